"""Which of JAX's packages are installed, read without importing them."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def installed(package: str) -> str | None:
    """A package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _among(*packages: str) -> dict[str, str]:
    """The versions of those of the packages that are installed."""
    versions = {package: installed(package) for package in packages}
    return {package: version for package, version in versions.items() if version}


def cuda_plugins() -> dict[str, str]:
    return _among("jax-cuda12-plugin", "jax-cuda12-pjrt", "jax-cuda13-plugin", "jax-cuda13-pjrt")


def rocm_plugins() -> dict[str, str]:
    return _among("jax-rocm60-plugin", "jax-rocm7-plugin", "jax-rocm10-plugin")


def requirement_of(owner: str, package: str) -> SpecifierSet:
    """The versions of `package` that `owner` first names, in any extra."""
    required = map(Requirement, metadata.requires(owner) or ())
    versions = next((each.specifier for each in required if each.name == package), SpecifierSet())
    versions.prereleases = True
    return versions
