"""The bytes of one tensor in a file."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from launcher.checkpoints.checksum import Checksum
from launcher.checkpoints.keeping import keep
from launcher.checkpoints.pinned import PinnedFile
from launcher.checkpoints.tensor import Box, Tensor, sliceable


class _Extent:
    """A range of a file. Once it is read whole, every part comes from that copy, while any part is in use."""

    def __init__(self, file: PinnedFile, offset: int, size: int, checksum: Checksum | None) -> None:
        self._file = file
        self._offset = offset
        self._size = size
        self._checksum = checksum
        self._whole: Callable[[], np.ndarray | None] = lambda: None
        self._lock = threading.Lock()  # or each thread that wants a part would read the whole

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            whole = self._whole()
            is_unverified = self._checksum is not None and not self._checksum.is_verified
            # A block of columns spans nearly all of a matrix, and so will the next block.
            if whole is None and (is_unverified or 2 * (stop - start) > self._size):
                whole = self._read_whole()
        if whole is None:
            return self._file.read(self._offset + start, self._offset + stop)
        if self._file.is_remote:
            keep(whole)
        return whole[start:stop]

    def _read_whole(self) -> np.ndarray:
        whole = self._file.read(self._offset, self._offset + self._size)
        if self._checksum:
            self._checksum.verify_or_defer(self._file, self._offset, whole)
        self._whole = weakref.ref(whole)
        return whole


def stored_tensor(
    file: PinnedFile,
    offset: int,
    shape: Sequence[int],
    dtype: Any,
    strides: Sequence[int] | None = None,
    checksum: Checksum | None = None,
) -> Tensor:
    """A tensor of raw values at an offset, by default in row-major order."""
    item = np.dtype(dtype).itemsize
    row_major = [item * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = tuple(strides or row_major)

    def position(index: Sequence[int]) -> int:
        return sum(place * step for place, step in zip(index, steps, strict=True))

    extent = _Extent(file, offset, position([size - 1 for size in shape]) + item, checksum)

    def read(box: Box) -> np.ndarray:
        first = position([part.start for part in box])
        last = position([part.stop - 1 for part in box])
        content = extent.read(first, last + item)
        return np.ndarray([part.stop - part.start for part in box], dtype, buffer=content, strides=steps)

    return sliceable(file.path, shape, dtype, read)
