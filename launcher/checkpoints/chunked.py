"""Tensors that a library stores in chunks, each of which it can only read and decode whole."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from launcher.checkpoints.keeping import keep
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Box, Piece, Tensor

Corner = tuple[int, ...]


def chunked_tensor(
    file: AnyPath,
    shape: Sequence[int],
    dtype: Any,
    chunk_shape: Sequence[int],
    read: Callable[[list[Box]], list[np.ndarray]],
) -> Tensor:
    """A tensor whose chunks come from `read`. One that is in use is not read again for another slice."""
    steps = [max(1, step) for step in chunk_shape]
    in_use: WeakValueDictionary[Corner, np.ndarray] = WeakValueDictionary()
    lock = threading.Lock()

    def box_of(corner: Corner) -> Box:
        axes = zip(corner, steps, shape, strict=True)
        return tuple(slice(start, min(start + step, size)) for start, step, size in axes)

    def chunks_at(corners: list[Corner]) -> dict[Corner, np.ndarray]:
        with lock:
            chunks = dict(in_use)
            absent = [corner for corner in corners if corner not in chunks]
            if absent:
                chunks.update(zip(absent, read([box_of(corner) for corner in absent]), strict=True))
            in_use.update(chunks)
        return chunks

    def fetch(box: Box) -> list[Piece]:
        starts = [range(part.start // step * step, part.stop, step) for part, step in zip(box, steps, strict=True)]
        corners = list(itertools.product(*starts))
        chunks = chunks_at(corners)
        for corner in corners:
            keep(chunks[corner])
        return [_piece(chunks[corner], corner, box) for corner in corners]

    return Tensor(file, tuple(shape), np.dtype(dtype), fetch)


def _piece(chunk: np.ndarray, corner: Corner, box: Box) -> Piece:
    """The part of a chunk that lies in a box."""
    axes = list(zip(corner, box, strict=True))
    place = tuple(max(0, start - part.start) for start, part in axes)
    within = [slice(max(0, part.start - start), part.stop - start) for start, part in axes]
    index: Any = (*within, ...)  # the ellipsis makes a view even of a scalar
    return place, chunk[index]
