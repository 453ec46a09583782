"""AMD cards, the ROCm plugin, and access to the driver."""

import os
import shlex

from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.packages import rocm_plugins
from launcher.devices.slurm import is_job_without_gpus
from launcher.devices.sysroot import system_path
from launcher.doctor.cards import NO_CARDS_ON_PURPOSE, NO_GPU_IN_JOB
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
    if name := amd.hidden_by:
        if is_job_without_gpus():
            return NO_GPU_IN_JOB
        on_purpose = os.environ[name].strip().lower() in NO_CARDS_ON_PURPOSE
        summary = f"{name}={shlex.quote(os.environ[name])} hides every AMD card"
        return Result("warn" if on_purpose else "fail", summary, f"unset {name}")
    if not os.access(system_path("/dev/kfd"), os.R_OK | os.W_OK):
        fix = 'sudo usermod -aG render,video "$USER"  # then log in again. A container needs --device /dev/kfd'
        return Result("fail", "cannot open /dev/kfd, so JAX would take the CPU", fix)
    versions = ", ".join(f"{package} {version}" for package, version in plugins.items())
    return Result("ok", f"{summarize(amd.devices)}, {versions}")
