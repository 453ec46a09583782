"""Whether JAX's CUDA plugin is installed, and suits the card, the driver and jaxlib."""

from packaging.version import Version

from launcher.devices.host import Host
from launcher.devices.nvidia import WHEELS
from launcher.devices.packages import cuda_plugins, installed
from launcher.doctor.fixes import install_jax
from launcher.doctor.result import Result
from launcher.util.commands import pip


def check(host: Host) -> Result | None:
    suitable = [wheel.name for wheel in host.nvidia.suitable_wheels]
    plugins = cuda_plugins()
    if not suitable:
        return None
    if not plugins:
        return Result("fail", "JAX's CUDA plugin is not installed, so JAX would take the CPU", install_jax(suitable[0]))
    present = [wheel.name for wheel in WHEELS if f"jax-{wheel.name}-plugin" in plugins]
    usable = next((name for name in present if name in suitable), None)
    if surplus := [package for package in plugins if f"-{usable}-" not in package]:
        cause = f"clashes with jax-{usable}-plugin" if usable else "does not suit this card or driver, or is incomplete"
        fix = f"{pip('uninstall', '-y', *surplus)} && {install_jax(usable or suitable[0])}"
        return Result("warn" if usable else "fail", f"{surplus[0]} {cause}", fix)
    jaxlib = installed("jaxlib") or "0"
    for package, version in plugins.items():
        if Version(version).release != Version(jaxlib).release:
            summary = f"{package} {version} is not compatible with the installed jaxlib {jaxlib}"
            return Result("fail", summary, install_jax(present[0]))
    return Result("ok", f"jax-{usable}-plugin {jaxlib}")
