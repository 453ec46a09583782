"""The safetensors container."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from launcher.checkpoints.tensor import Tensor, mapped_tensor
from launcher.errors import InputError

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def recognises(start: bytes) -> bool:
    return start[8:9] == b"{"


def read_headers(file: Path) -> dict[str, Tensor]:
    try:
        # The library checks the header against the file, but it would copy each tensor and hides the offsets.
        with safe_open(file, "numpy"), file.open("rb") as opened:
            entries = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
            data = opened.tell()
    except SafetensorError as error:
        raise InputError(f"{file} is cut short or damaged ({error}). Copy or download it again.") from None
    entries.pop("__metadata__", None)
    return {
        name: mapped_tensor(
            file,
            data + entry["data_offsets"][0],
            tuple(entry["shape"]),
            np.dtype(_FLOATS.get(entry["dtype"], np.uint8)),
        )
        for name, entry in entries.items()
    }
