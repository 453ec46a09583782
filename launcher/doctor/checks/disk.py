"""Free space for downloads and for compiled code."""

import os
import shutil
from pathlib import Path

from launcher.devices.host import Host
from launcher.doctor.result import Result
from launcher.util.cache import cache_root
from launcher.util.sizes import format_bytes

_ROOMY_DISK = 2 * 10**9


def check(_host: Host) -> Result:
    from huggingface_hub.constants import HF_HUB_CACHE

    places = {"HF_HOME": ("downloads", Path(HF_HUB_CACHE)), "LAUNCH_CACHE_DIR": ("compiled code", cache_root())}
    free = {}
    for variable, (use, path) in places.items():
        free[use] = _free_bytes(path)
        if free[use] < _ROOMY_DISK:
            summary = f"only {format_bytes(free[use])} is free for {use}, in {path}"
            return Result("warn", summary, f"# free some space, or point {variable} at a larger disk")
    return Result("ok", f"{format_bytes(free['downloads'])} is free for downloads, in {HF_HUB_CACHE}")


def _free_bytes(path: Path) -> int:
    """The free space on the disk of a path that may not exist yet."""
    places = (path, *path.absolute().parents)
    nearest = next(place for place in places if os.path.exists(place))
    return shutil.disk_usage(nearest).free
