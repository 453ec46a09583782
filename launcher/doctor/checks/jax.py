"""Asks JAX which devices it really gets, in a child process."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.doctor.child import run_child, why_not_start_tpu
from launcher.doctor.fixes import clear_library_path, install_jax
from launcher.doctor.result import Result
from launcher.util.validation import seconds_setting

_CHILD = Path(__file__).parent.parent / "probe_child.py"
_DEFAULT_SECONDS = {"cpu": 20, "gpu": 30, "tpu": 60}


def check(host: Host) -> Result:
    expected = host.devices
    if reason := why_not_start_tpu(host):
        summary = f"JAX was not started, since {reason}"
        return Result("warn", summary, "# a prediction confirms the devices when it starts")
    seconds = seconds_setting("LAUNCH_PROBE_SECONDS", _DEFAULT_SECONDS[expected[0].platform])
    report = run_child(host, [str(_CHILD)], seconds)
    if report is None:
        summary = f"JAX did not start within {seconds:g} s: a driver may be stuck, or a TPU may wait for other hosts"
        return Result("fail", summary, f"export LAUNCH_PROBE_SECONDS={5 * seconds:g}  # if the machine is only slow")
    return _compare(report, host)


def _compare(report: Any, host: Host) -> Result:
    """The result of setting the devices that JAX reported against those that the machine has."""
    expected = host.devices
    reported = report.get("devices", [])
    got = Counter(platform for platform, _ in reported)
    platform = expected[0].platform
    if got[platform] >= len(expected):
        kinds = Counter(kind for _, kind in reported)
        return Result("ok", f"JAX starts, with {_tally(kinds)}")
    summary = f"JAX gets {_tally(got)}, where this machine has {summarize(expected)}" if got else "JAX fails to start"
    error = next(iter(report["errors"]), "")
    return Result("fail", f"{summary}\n{error[:600]}".strip(), _cure(error, host))


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in counts.items())


def _cure(error: str, host: Host) -> str:
    reinstall = install_jax(host.jax_extra())
    cures = {  # by a pattern in the runtime's first error
        r"Unable to load cu|Outdated \w+ installation": clear_library_path(),
        r"not compatible with the installed jaxlib": reinstall,
        r"CUDA_ERROR_NO_DEVICE": "unset CUDA_VISIBLE_DEVICES",
        r"COMPAT_NOT_SUPPORTED|SYSTEM_DRIVER_MISMATCH": "# cuda-compat does not suit here: take it off the path",
        r"CUDA_ERROR_(UNKNOWN|SYSTEM_NOT_READY)|cuInit": "nvidia-smi  # the driver is broken or not ready: repair it",
        r"XLA_FLAGS": "unset XLA_FLAGS",
        r"already in use|resource busy|lockfile": "sudo lsof -w /dev/accel* /dev/vfio/*  # names the holder",
    }
    for pattern, cure in cures.items():
        if re.search(pattern, error):
            return cure
    steering = [name for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME") if os.environ.get(name)]
    return f"unset {' '.join(steering)}" if steering else reinstall
