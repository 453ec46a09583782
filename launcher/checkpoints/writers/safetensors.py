"""A Hugging Face folder. The file is written here, since its library wants every tensor in memory at once."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from launcher.checkpoints.formats.safetensors import DTYPES
from launcher.checkpoints.writers.description import write_description
from launcher.checkpoints.writers.export import Export
from launcher.checkpoints.writers.huggingface import check, stored_form

__all__ = ["check", "write"]


def write(export: Export, folder: Path) -> None:
    stored, config = stored_form(export, flax=False)
    # The widest first, so that each is aligned for its type.
    tensors = dict(sorted(stored.items(), key=lambda item: -export.type_of(item[1]).itemsize))
    codes = {dtype: code for code, dtype in DTYPES.items()}
    end = 0
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for name, tensor in tensors.items():
        dtype = export.type_of(tensor)
        start = end
        end += math.prod(tensor.shape) * dtype.itemsize
        entries[name] = {"dtype": codes[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for chunks in export.chunks(tensors):
            file.writelines(chunk.view(np.uint8).data for chunk in chunks)
    write_description(export, folder, config)
