"""A cache of rounded weights for one test alone."""

import os
from pathlib import Path


def own_weights_cache(root):
    """The settings that turn it on, in a new folder. Compiled code is still the suite's."""
    root.mkdir()
    for name in ("kernels", "programs"):
        shared = Path(os.environ["LAUNCH_CACHE_DIR"], name)
        shared.mkdir(0o700, parents=True, exist_ok=True)
        (root / name).symlink_to(shared)
    return {"LAUNCH_CACHE_DIR": str(root), "LAUNCH_WEIGHTS_CACHE_GB": "1"}
