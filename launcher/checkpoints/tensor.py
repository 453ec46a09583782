"""A tensor whose header is known and whose bytes are not yet read. Slicing and joining read nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy the name bfloat16
import numpy as np

from launcher.checkpoints.remote import AnyPath
from launcher.errors import InputError
from launcher.util.copying import copy_values

Box = tuple[slice, ...]  # a plain start and stop for every axis
Piece = tuple[tuple[int, ...], np.ndarray]  # where in a box it starts, and its values

_CHUNK_ITEMS = 1 << 24


@dataclass(frozen=True)
class Tensor:
    file: AnyPath
    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[Box], list[Piece]]  # in as many pieces as the files hold it in, which saves a copy

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> list[Piece]:
        return self.fetch(tuple(slice(0, size) for size in self.shape)) if self.nbytes else []

    def read(self) -> np.ndarray:
        pieces = self.pieces()
        return pieces[0][1] if len(pieces) == 1 else self._assembled(pieces)

    def in_rows(self, pieces: list[Piece]) -> np.ndarray:
        """Its own pieces, as one array in row-major order."""
        return pieces[0][1] if len(pieces) == 1 and pieces[0][1].flags.c_contiguous else self._assembled(pieces)

    def _assembled(self, pieces: list[Piece]) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype)
        for corner, values in pieces:
            box: Any = (*(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True)), ...)
            copy_values(values.astype(self.dtype, copy=False), whole[box])
        return whole

    def __getitem__(self, index: slice | Box) -> "Tensor":
        given = index if isinstance(index, tuple) else (index,)
        kept = [
            range(size)[part]
            for size, part in zip(self.shape, (*given, *[slice(None)] * len(self.shape)), strict=False)
        ]

        def fetch(box: Box) -> list[Piece]:
            return self.fetch(
                tuple(slice(own.start + part.start, own.start + part.stop) for own, part in zip(kept, box, strict=True))
            )

        return replace(self, shape=tuple(map(len, kept)), fetch=fetch)

    def sliced(self, axis: int, start: int, stop: int) -> "Tensor":
        """The tensor's entries from `start` to `stop` along one axis."""
        earlier_axes = (slice(None),) * axis
        return self[(*earlier_axes, slice(start, stop))]

    def transposed(self) -> "Tensor":
        def fetch(box: Box) -> list[Piece]:
            return [(corner[::-1], values.T) for corner, values in self.fetch(box[::-1])]

        return replace(self, shape=self.shape[::-1], fetch=fetch)

    def squeezed(self, rank: int) -> "Tensor":
        """Without a leading axis of 1, if it has one more than `rank`."""
        if len(self.shape) != rank + 1 or self.shape[0] != 1:
            return self
        return replace(
            self,
            shape=self.shape[1:],
            fetch=lambda box: [(corner[1:], values[0]) for corner, values in self.fetch((slice(0, 1), *box))],
        )

    def chunks(self) -> Iterator["Tensor"]:
        """Runs of the first axis, each of bounded size."""
        if not self.shape:
            yield self
            return
        rows = max(1, _CHUNK_ITEMS // max(1, math.prod(self.shape[1:])))
        yield from (self[start : start + rows] for start in range(0, self.shape[0], rows))


def sliceable(file: AnyPath, shape: Sequence[int], dtype: Any, read: Callable[[Box], np.ndarray]) -> Tensor:
    return Tensor(file, tuple(shape), np.dtype(dtype), lambda box: [((0,) * len(box), np.asarray(read(box)))])


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, edges = parts[0], [0, *accumulate(part.shape[axis] for part in parts)]

    def changed(values: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    def fetch(box: Box) -> list[Piece]:
        pieces = []
        for part, edge in zip(parts, edges, strict=False):
            start, stop = max(box[axis].start, edge), min(box[axis].stop, edge + part.shape[axis])
            for corner, values in part.fetch(changed(box, slice(start - edge, stop - edge))) if start < stop else ():
                pieces.append((changed(corner, corner[axis] + start - box[axis].start), values))
        return pieces

    return Tensor(first.file, changed(first.shape, edges[-1]), np.result_type(*(part.dtype for part in parts)), fetch)


def rounded(array: np.ndarray, dtype: str, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise InputError(f"{name} has values too large for {dtype}. Use bfloat16.") from None


def same_values(first: Tensor, second: Tensor) -> bool:
    """One row is compared first, since tensors that differ mostly do so at once."""
    rows = first[:1].read(), second[:1].read()  # kept, so that a tensor read whole for its checksum stays at hand
    if not np.array_equal(*rows):
        return False
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(np.array_equal(ours.read(), theirs.read()) for ours, theirs in pairs)
