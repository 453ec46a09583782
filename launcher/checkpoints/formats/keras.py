"""Keras's HDF5 files, as transformers wrote them."""

import itertools
import re
from typing import Any

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import damage_explained, require, require_few
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Box, Tensor, sliceable

# What comes before this varies with the version of TensorFlow.
_TAIL = re.compile(r"(?:^|/)((?:h_\._\d+/.+|wte|wpe|ln_f|lm_head|multiple_choice_head/.+)/\w+):0$")


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start.startswith(b"\x89HDF")


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    import h5py

    tensors = {}
    seen = itertools.count()

    def visit(path: str, dataset: Any) -> None:
        require_few(next(seen))
        if not isinstance(dataset, h5py.Dataset):
            return
        require(not (dataset.external or dataset.is_virtual), f"{path} lies in another file")
        require(dataset.id.get_storage_size() or not dataset.size, f"{path} was never written")
        tail = _TAIL.search(path)
        name = tail[1].replace("_._", ".").replace("/", ".") if tail else path
        require(name not in tensors, f"it has {name} twice")
        offset = dataset.id.get_offset()
        if offset is None:  # chunked, and perhaps compressed
            tensors[name] = sliceable(file.path, dataset.shape, dataset.dtype, lambda box: read_chunked(path, box))
        else:
            require(offset + dataset.nbytes <= file.size, "it ends before its tensors do")
            tensors[name] = stored_tensor(file, offset, dataset.shape, dataset.dtype)

    def read_chunked(path: str, box: Box) -> Any:
        with damage_explained(file), file.open() as opened, h5py.File(opened, "r") as store:
            values = store[path][box]  # HDF5 verifies a chunk's checksum, if it has one
        file.require_unchanged()
        return values

    with file.open() as opened, h5py.File(opened, "r") as store:
        store.visititems(visit)  # it follows no link out of the file
    return tensors


FORMAT = FileFormat(recognises, read_headers, usual_names=("tf_model.h5",), suffixes=(".h5",))
