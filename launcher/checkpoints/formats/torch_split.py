"""finetuneanon's and KoboldAI's split checkpoints: m.pt names a file for each tensor."""

import re
from typing import Any

import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.damage import damage_explained, require, require_counts, require_few
from launcher.checkpoints.formats.pickles import Placeholder
from launcher.checkpoints.formats.torch_file import read_tree
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor

INDEX = "m.pt"
_LONGEST_PATH = 4096


def is_index(tree: Any) -> bool:
    if not isinstance(tree, dict):
        return False
    has_weights = any(isinstance(name, str) and name.endswith(".weight") for name in tree)
    return has_weights and all(isinstance(entry, str | tuple | list) for entry in tree.values())


def read_split(index: PinnedFile, entries: dict[Any, Any], files: PinnedFiles) -> dict[str, Tensor]:
    require_few(len(entries))
    tensors = {}
    for name, entry in entries.items():
        require(isinstance(name, str), "a tensor has no name")
        written_path, shape = (entry, None) if isinstance(entry, str) else entry
        path = index.path.parent / _last_part(written_path)
        with damage_explained(path):
            file = files[path]
            tensors[name] = _saved_tensor(file) if shape is None else _raw_tensor(file, shape)
    return tensors


def _last_part(path: str) -> str:
    """A file's name. The folders before it are those of the machine that wrote it."""
    require(isinstance(path, str) and len(path) <= _LONGEST_PATH, "a tensor's path is not one")
    name = re.split(r"[/\\]", path)[-1]
    require(name not in ("", ".", ".."), "a tensor's path names no file")
    return name


def _saved_tensor(file: PinnedFile) -> Tensor:
    tensor = read_tree(file)
    if not isinstance(tensor, Tensor):
        raise ValueError("it does not hold one tensor alone")
    return tensor


def _raw_tensor(file: PinnedFile, shape: Any) -> Tensor:
    if isinstance(shape, Placeholder):  # a torch.Size
        (shape,) = shape.arguments
    require(len(shape) <= 4, "its shape has too many axes")
    require_counts(*shape)
    tensor = stored_tensor(file, 0, shape, np.float16)
    require(tensor.nbytes == file.size, f"its shape needs {tensor.nbytes:,} bytes of float16")
    return tensor
