"""Has real Mesh TensorFlow judge a layout, in a child process: TensorFlow never enters ours."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from launcher.errors import InputError, LaunchError
from launcher.legacy.mesh_tensorflow import MtfLayout, dimensions
from launcher.spec import ModelSpec
from launcher.util.commands import pip

_CHILD = Path(__file__).with_name("verify_child.py")
_SECONDS = 600


def judge_layouts(cases: Sequence[dict[str, Any]]) -> list[str | None]:
    """Mesh TensorFlow's error, or None, for each case of `sizes`, `mesh_shape`, `layout` and `devices`."""
    if not (find_spec("mesh_tensorflow") and find_spec("tensorflow")):
        raise InputError(f"--verify needs Mesh TensorFlow. In the clone, run: {pip('install', '.[mtf]')}")
    quiet = {"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3", "NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu"}
    try:
        child = subprocess.run(
            [sys.executable, "-P", _CHILD],
            input=json.dumps(cases),
            env=os.environ | quiet,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(f"Mesh TensorFlow did not finish within {_SECONDS} s.") from None
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise LaunchError(f"Mesh TensorFlow failed to run: {last_line}")
    verdicts: list[str | None] = json.loads(child.stdout.splitlines()[-1])
    return verdicts


def verify_layout(spec: ModelSpec, batch: int, layout: MtfLayout) -> str:
    devices = len(layout.gpu_ids) if layout.gpu_ids else None
    case = {
        "sizes": dimensions(spec, batch),
        "mesh_shape": layout.mesh_shape,
        "layout": layout.layout,
        "devices": devices,
    }
    if error := judge_layouts([case])[0]:
        raise LaunchError(f"Mesh TensorFlow rejects {layout.mesh_shape} with {layout.layout}: {error}")
    return f"verified: Mesh TensorFlow lowered and ran a layer on {layout.mesh_shape} with {layout.layout}"
