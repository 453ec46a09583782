"""The safetensors container. Its library would copy each tensor, hides the offsets, and reads only local files."""

import json
import math

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import require, require_counts
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor

DTYPES = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}
_READ_DTYPES = {**DTYPES, "I8": np.dtype(np.int8), "U8": np.dtype(np.uint8)}
_MOST_HEADER_BYTES = 16 << 20


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start[8:9] == b"{" and start[4:8] == bytes(4)


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    with file.open() as opened:
        length = int.from_bytes(opened.read(8), "little")
        require(length <= _MOST_HEADER_BYTES, f"its header is over {_MOST_HEADER_BYTES:,} bytes")
        entries = json.loads(opened.read(length))
    entries.pop("__metadata__", None)
    data_bytes = file.size - 8 - length
    tensors = {}
    for name, entry in entries.items():
        start, stop = entry["data_offsets"]
        shape = entry["shape"]
        dtype = _READ_DTYPES.get(entry["dtype"])
        require_counts(start, stop, *shape)
        require(stop <= data_bytes, "it ends before its tensors do")
        require(dtype is None or stop - start == math.prod(shape) * dtype.itemsize, "a tensor's size is wrong")
        tensors[name] = stored_tensor(file, 8 + length + start, shape, dtype or np.bool_)
    return tensors


FORMAT = FileFormat(recognises, read_headers, usual_names=("model.safetensors",), suffixes=(".safetensors",))
