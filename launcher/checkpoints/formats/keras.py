"""Keras's HDF5 files, as transformers wrote them."""

import contextlib
import gc
import itertools
import re
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from launcher.checkpoints.chunked import chunked_tensor
from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import damage_explained, require, require_few
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Box, Tensor

# What comes before this varies with the version of TensorFlow.
_TAIL = re.compile(r"(?:^|/)((?:h_\._\d+/.+|wte|wpe|ln_f|lm_head|multiple_choice_head/.+)/\w+):0$")
_ONE_AT_A_TIME = threading.Lock()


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
            read = partial(read_chunked, path)
            tensors[name] = chunked_tensor(file.path, dataset.shape, dataset.dtype, dataset.shape, read)
        else:
            require(offset + dataset.nbytes <= file.size, "it ends before its tensors do")
            tensors[name] = stored_tensor(file, offset, dataset.shape, dataset.dtype)

    def read_chunked(path: str, boxes: list[Box]) -> list[Any]:
        with damage_explained(file), _opened(file) as store:
            values = [np.asarray(store[path][box]) for box in boxes]  # HDF5 verifies any checksums
        file.require_unchanged()
        return values

    with _opened(file) as store:
        store.visititems(visit)  # it follows no link out of the file
    return tensors


@contextlib.contextmanager
def _opened(file: PinnedFile) -> Iterator[Any]:
    """The file in h5py, with Python's garbage collector paused.

    h5py holds a global lock while it waits for bytes. If the thread that downloads them collected one of h5py's
    objects, it would wait for that lock for ever.
    """
    import h5py

    with _ONE_AT_A_TIME:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with file.open() as opened, h5py.File(opened, "r") as store:
                yield store
        finally:
            if was_collecting:
                gc.enable()


FORMAT = FileFormat(recognises, read_headers, usual_names=("tf_model.h5",), suffixes=(".h5",))
