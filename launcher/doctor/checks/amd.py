"""AMD cards, the ROCm plugin, and access to the driver."""

import os

from launcher.devices.amd import VISIBILITY_SETTINGS
from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.packages import rocm_plugins
from launcher.devices.sysroot import system_path
from launcher.doctor.cards import NO_CARDS_ON_PURPOSE
from launcher.doctor.fixes import install_jax
from launcher.doctor.result import Result


def check(host: Host) -> Result | None:
    amd = host.amd
    plugins = rocm_plugins()
    if not amd.cards:
        return None
    if not plugins:
        summary = f"JAX cannot use the {summarize(amd.cards)} without a ROCm plugin"
        return Result("warn", summary, f"{install_jax('rocm7-local')}  # if ROCm 7 supports the card and is installed")
    if not amd.devices:
        names = [name for name in VISIBILITY_SETTINGS if name in os.environ]
        on_purpose = any(os.environ[name].strip().lower() in NO_CARDS_ON_PURPOSE for name in names)
        summary = f"{' with '.join(names)} hides every AMD card"
        return Result("warn" if on_purpose else "fail", summary, f"unset {' '.join(names)}")
    if not os.access(system_path("/dev/kfd"), os.R_OK | os.W_OK):
        fix = 'sudo usermod -aG render,video "$USER"  # then log in again. A container needs --device /dev/kfd'
        return Result("fail", "cannot open /dev/kfd, so JAX would take the CPU", fix)
    versions = ", ".join(f"{package} {version}" for package, version in plugins.items())
    return Result("ok", f"{summarize(amd.devices)}, {versions}")
