"""Whether the libraries that launch runs on are installed, in step, and of tested versions."""

import platform

from packaging.specifiers import SpecifierSet

from launcher.devices.host import Host
from launcher.devices.packages import installed, requirement_of
from launcher.doctor.checks.apple import NO_WHEELS, is_intel_mac
from launcher.doctor.result import Result, Status
from launcher.util.commands import pip
from launcher.util.versions import describe_untested, install_tested, is_tested

# Only compiling the kernels needs numba, and they may be in the cache already.
_IF_UNTESTED: dict[str, Status] = {"jax": "fail", "llvmlite": "fail", "numba": "warn"}


def check(_host: Host) -> Result:
    found = {name: installed(name) for name in ("jax", "jaxlib", "numba", "llvmlite", "tokenizers")}
    has_jax = found["jax"] and found["jaxlib"] and is_tested("jax", found["jax"])
    if not has_jax and is_intel_mac():  # no pip command could mend it
        return NO_WHEELS
    if missing := [name for name, version in found.items() if version is None]:
        return Result("fail", f"not installed: {', '.join(missing)}", pip("install", *missing))
    versions = {name: str(version) for name, version in found.items()}
    for owner, part in (("jax", "jaxlib"), ("numba", "llvmlite")):
        wanted = requirement_of(owner, part)
        if versions[part] not in wanted:
            summary = f"{owner} {versions[owner]} needs {part}{wanted}, but {versions[part]} is installed"
            return Result("fail", summary, pip("install", f"{part}{wanted}"))
    if versions["tokenizers"] not in SpecifierSet("<1", prereleases=True):
        summary = f"tokenizers {versions['tokenizers']} has another interface than the 0.x that launch uses"
        return Result("fail", summary, pip("install", "tokenizers<1"))
    for name, status in _IF_UNTESTED.items():
        if not is_tested(name, versions[name]):
            return Result(status, describe_untested(name, versions[name]), install_tested(name))
    return Result("ok", f"Python {platform.python_version()}, jax {versions['jax']}, numba {versions['numba']}")
