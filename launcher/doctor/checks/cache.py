"""Whether compiled code can be kept between runs."""

import os

from launcher.devices.host import Host
from launcher.doctor.result import Result
from launcher.util.cache import cache_folder, cache_root


def check(_host: Host) -> Result:
    root = cache_root()
    folders = [cache_folder("kernels"), cache_folder("programs")]
    if all(folder and os.access(folder, os.W_OK) for folder in folders):
        return Result("ok", f"compiled code is kept in {root}")
    summary = f"{root} is not a folder that you alone can write, so every run compiles again"
    return Result("warn", summary, 'export LAUNCH_CACHE_DIR="$(mktemp -d)"  # or any folder of your own')
