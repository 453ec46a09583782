"""Settings that send JAX to another platform without a word."""

import os
import shlex

from launcher.devices.host import Host
from launcher.doctor.result import Result


def check(host: Host) -> Result:
    wanted = host.devices[0].backend
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        value = os.environ.get(name)
        setting = f"{name}={shlex.quote(value or '')}"
        fix = f"unset {name}"
        if value == "" and wanted == "tpu" and name == "JAX_PLATFORMS":
            return Result("warn", f"{setting} lets other JAX programs fall to the CPU when the TPU is busy", fix)
        if not value:
            continue
        if name == "JAX_PLATFORMS" and "gpu" in value.split(","):
            summary = f"{setting} demands every GPU maker's plugin at once, so other JAX programs fail"
            return Result("warn", summary, fix)
        first = value.split(",")[0].strip()
        if first in (wanted, host.devices[0].platform):
            continue
        if wanted != "cpu":
            return Result("fail", f"{setting} keeps JAX off the {host.devices[0].kind}", fix)
        return Result("warn", f"{setting} asks for a device that this machine does not show", fix)
    return Result("ok", "nothing steers JAX to another platform")
