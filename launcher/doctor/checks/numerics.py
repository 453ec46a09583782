"""Whether the devices compute the right numbers. A child process runs the engine's own check."""

from pathlib import Path

from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.child import is_admitted, run_child, why_not_start_tpu
from launcher.doctor.result import Result
from launcher.util.validation import seconds_setting

# The child must import this very copy of the package, which need not be an installed one.
_CHILD = (
    "import runpy, sys; sys.path.insert(0, sys.argv[1]); import launcher; del sys.path[0];"
    "runpy.run_module('launcher.engine.numerics', run_name='__main__')"
)
_PACKAGE_PARENT = Path(__file__).parents[3]
_DEFAULT_SECONDS = 600


def has_free_accelerator(host: Host) -> bool:
    devices = host.devices
    if devices[0].platform == "cpu" or any(device.is_shared for device in devices):
        return False
    return not why_not_start_tpu(host) and is_admitted(host, DeviceRequest())


def check(host: Host) -> Result:
    if reason := why_not_start_tpu(host):
        return Result("warn", f"nothing was run, since {reason}", "# the first prediction makes the same check")
    seconds = seconds_setting("LAUNCH_NUMERICS_SECONDS", _DEFAULT_SECONDS)
    report = run_child(host, ["-c", _CHILD, str(_PACKAGE_PARENT)], seconds)
    if report is None:
        summary = f"the tiny models did not finish within {seconds:g} s: a driver or a link may be stuck"
        return Result("fail", summary, f"export LAUNCH_NUMERICS_SECONDS={5 * seconds:g}  # if the machine is only slow")
    if "errors" in report:
        summary = f"the tiny models could not run\n{report['errors'][0][:600]}"
        return Result("fail", summary, "# mend any other check that fails, or report this with `launch doctor --json`")
    if report["faults"]:
        summary = "\n".join([f"the numbers are wrong on {report['devices']}", *report["faults"]])
        return Result("fail", summary, "# try another driver or JAX, and report this with `launch doctor --json`")
    errors = report["largest_errors"]
    within = " and ".join(f"{error:.1g} at {precision}" for precision, error in errors.items())
    summary = f"every family agrees with float64 on {report['devices']}, to {within}"
    return Result("ok", summary, facts={"largest_errors": errors})
