"""Whether libtpu is installed, may load, and suits JAX and the chips."""

import os

from packaging.version import Version

from launcher.devices.host import Host
from launcher.devices.packages import installed, requirement_of
from launcher.doctor.fixes import install_jax
from launcher.doctor.result import Result
from launcher.util.commands import pip


def check(host: Host) -> Result | None:
    if not host.tpus.chips:
        return None
    if os.environ.get("TPU_LOAD_LIBRARY") == "0":
        return Result("fail", "TPU_LOAD_LIBRARY=0 forbids loading libtpu", "unset TPU_LOAD_LIBRARY")
    generation = host.tpus.chips[0].generation
    jax = installed("jax") or "0"
    if Version(jax).release < generation.least_jax:
        return Result("fail", f"jax {jax} is older than the {generation.kind}", pip("install", "--upgrade", "jax[tpu]"))
    if own := os.environ.get("TPU_LIBRARY_PATH"):
        if not os.path.isfile(own):
            return Result("fail", f"TPU_LIBRARY_PATH names {own}, which does not exist", "unset TPU_LIBRARY_PATH")
        return Result("ok", f"libtpu is {own}, from TPU_LIBRARY_PATH")
    libtpu = installed("libtpu") or installed("libtpu-nightly")
    if libtpu is None:
        return Result("fail", "libtpu is not installed, so JAX would take the CPU", install_jax("tpu"))
    wanted = requirement_of("jax", "libtpu")
    if libtpu not in wanted:
        return Result("warn", f"jax {jax} was built for libtpu{wanted}, but {libtpu} is installed", install_jax("tpu"))
    return Result("ok", f"libtpu {libtpu}")
