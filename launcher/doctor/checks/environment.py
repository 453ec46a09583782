"""Settings left over from other work."""

import os

from launcher.devices.host import Host
from launcher.doctor.result import Result


def check(host: Host) -> Result:
    problems: dict[str, str] = {}
    if os.environ.get("XLA_CLIENT_MEM_FRACTION") and os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
        problems["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "is set beside XLA_CLIENT_MEM_FRACTION, which JAX refuses on a GPU"
    fatal = bool(problems) and host.devices[0].platform == "gpu"
    if "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        problems["XLA_FLAGS"] = "splits the CPU into virtual devices"
    if os.environ.get("JAX_NUM_CPU_DEVICES", "1") != "1":
        problems["JAX_NUM_CPU_DEVICES"] = "splits the CPU into virtual devices"
    for name in ("JAX_BACKEND_TARGET", "COLAB_TPU_ADDR"):
        if os.environ.get(name):
            problems[name] = "names a remote TPU, as on old Colab, but launch uses only this machine's devices"
    if os.environ.get("LAUNCH_KERNELS"):
        problems["LAUNCH_KERNELS"] = "can turn the fast CPU kernels off"
    if not problems:
        return Result("ok", "no leftover settings")
    summary = "\n".join(f"{name} {problem}" for name, problem in problems.items())
    return Result("fail" if fatal else "warn", summary, f"unset {' '.join(problems)}")
