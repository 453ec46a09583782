"""Reads /sys, /dev, /proc and /tmp, under LAUNCH_SYSROOT if that is set."""

import os
from pathlib import Path

from launcher.errors import InputError, brief


def sysroot() -> Path | None:
    named = os.environ.get("LAUNCH_SYSROOT")
    if named and not os.path.isdir(named):
        raise InputError(f"LAUNCH_SYSROOT is {brief(named, 300)}, which is not a folder. Correct it, or unset it.")
    return Path(named).absolute() if named else None


def system_path(path: str) -> Path:
    return (sysroot() or Path("/")) / path.lstrip("/")


def read(path: Path) -> str:
    """A file's text. It is empty if the file is absent or closed to us, as kernel files often are."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def pci_devices(vendor: str) -> list[Path]:
    """A vendor's devices, in bus order. Only function 0 counts, since one chip can have several."""
    entries = sorted(system_path("/sys/bus/pci/devices").glob("*.0"))
    return [entry for entry in entries if read(entry / "vendor") == vendor]
