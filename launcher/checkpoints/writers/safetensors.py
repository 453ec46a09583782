"""A Hugging Face folder. The file is written here, since its library wants every tensor in memory at once."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from launcher.checkpoints.adapters.adapter import ADAPTER_WEIGHTS
from launcher.checkpoints.adapters.config import ADAPTER_CONFIG
from launcher.checkpoints.adapters.names import SOFT_PROMPT
from launcher.checkpoints.formats.safetensors import DTYPES
from launcher.checkpoints.tensor import Tensor
from launcher.checkpoints.writers.description import write_description
from launcher.checkpoints.writers.export import Export
from launcher.checkpoints.writers.huggingface import check, stored_form

__all__ = ["check", "write"]


def write(export: Export, folder: Path) -> None:
    stored, config = stored_form(export, flax=False)
    folder.mkdir()
    _write_file(export, stored, folder / "model.safetensors")
    write_description(export, folder, config)
    if export.spec.virtual_tokens:
        _write_soft_prompt(export, folder)


def _write_soft_prompt(export: Export, folder: Path) -> None:
    """A soft prompt cannot be merged, so it stays an adapter, which names the weights beside it as its base."""
    _write_file(export, {SOFT_PROMPT: export.tensors["soft_prompt.weight"].transposed()}, folder / ADAPTER_WEIGHTS[0])
    config = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": ".",
        "num_virtual_tokens": export.spec.virtual_tokens,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _write_file(export: Export, stored: dict[str, Tensor], path: Path) -> None:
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
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for chunks in export.chunks(tensors):
            file.writelines(chunk.view(np.uint8).data for chunk in chunks)
