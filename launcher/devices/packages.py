"""Which of JAX's packages are installed, read without importing them."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _among(*packages: str) -> dict[str, str]:
    return {package: version for package in packages if (version := installed(package))}


def cuda_plugins() -> dict[str, str]:
    return _among(*(f"jax-cuda{major}-{part}" for major in (12, 13) for part in ("plugin", "pjrt")))


def rocm_plugins() -> dict[str, str]:
    return _among(*(f"jax-rocm{major}-plugin" for major in (60, 7, 10)))


def requirement_of(owner: str, package: str) -> SpecifierSet:
    """The versions of `package` that `owner` first names, in any extra."""
    required = map(Requirement, metadata.requires(owner) or ())
    versions = next((each.specifier for each in required if each.name == package), SpecifierSet())
    versions.prereleases = True
    return versions
