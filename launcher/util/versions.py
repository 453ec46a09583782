"""The versions of the libraries whose private interfaces we use. setup.cfg states the same bounds."""

from packaging.specifiers import SpecifierSet

from launcher.errors import DeviceError
from launcher.util.commands import pip

TESTED_VERSIONS = {"jax": ">=0.10.2,<0.13", "numba": ">=0.62,<0.69", "llvmlite": ">=0.45,<0.51"}


def is_tested(package: str, version: str) -> bool:
    return SpecifierSet(TESTED_VERSIONS[package]).contains(version, prereleases=True)


def describe_untested(package: str, version: str) -> str:
    return f"{package} {version} is outside the versions that launch is tested with, {TESTED_VERSIONS[package]}"


def install_tested(package: str) -> str:
    """The command that installs a tested version of a package."""
    return pip("install", package + TESTED_VERSIONS[package])


def require_tested(package: str, version: str) -> None:
    """Refuses a version outside the bounds, whose private interfaces may have changed."""
    if not is_tested(package, version):
        raise DeviceError(f"{describe_untested(package, version)}\n  fix: {install_tested(package)}")
