"""A tensor whose header is known and whose bytes are not yet read. Slicing and joining read nothing."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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

FLOAT_TYPES = ("float32", "bfloat16", "float16")  # which a weight may have
_CHUNK_ITEMS = 1 << 24


@dataclass(frozen=True)
class Tensor:
    file: AnyPath
    shape: tuple[int, ...]
    dtype: np.dtype
    # It reads at once, and gives as many pieces as the files hold, which saves a copy. Computed ones come on demand.
    fetch: Callable[[Box], Iterable[Piece]]
    quantized_bits: int | None = None  # of a value in the file, if `fetch` dequantises it. Scales are not counted.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def pieces(self) -> list[Piece]:
        return list(self.stream())

    def stream(self) -> Iterator[Piece]:
        """The tensor's pieces, for a reader that needs only one at a time."""
        return iter(self.fetch(tuple(slice(0, size) for size in self.shape)) if self.nbytes else [])

    def read(self) -> np.ndarray:
        pieces = self.pieces()
        if len(pieces) != 1:
            return self._assembled(pieces)
        _, values = pieces[0]
        return values

    def in_rows(self, pieces: list[Piece]) -> np.ndarray:
        """The tensor's `pieces`, as one array in row-major order."""
        if len(pieces) == 1:
            _, values = pieces[0]
            if values.flags.c_contiguous:
                return values
        return self._assembled(pieces)

    def _assembled(self, pieces: list[Piece]) -> np.ndarray:
        whole = np.empty(self.shape, self.dtype)
        for corner, values in pieces:
            box = [slice(start, start + size) for start, size in zip(corner, values.shape, strict=True)]
            index: Any = (*box, ...)  # the ellipsis makes a view even of a scalar
            copy_values(values.astype(self.dtype, copy=False), whole[index])
        return whole

    def __getitem__(self, index: slice | Box) -> "Tensor":
        given = index if isinstance(index, tuple) else (index,)
        kept = [range(size) for size in self.shape]
        for axis, part in enumerate(given[: len(kept)]):
            kept[axis] = kept[axis][part]

        def fetch(box: Box) -> Iterable[Piece]:
            return self.fetch(
                tuple(slice(own.start + part.start, own.start + part.stop) for own, part in zip(kept, box, strict=True))
            )

        return replace(self, shape=tuple(map(len, kept)), fetch=fetch)

    def sliced(self, axis: int, start: int, stop: int) -> "Tensor":
        """The tensor's entries from `start` to `stop` along one axis."""
        earlier_axes = (slice(None),) * axis
        return self[(*earlier_axes, slice(start, stop))]

    def transposed(self) -> "Tensor":
        def fetch(box: Box) -> Iterable[Piece]:
            return ((corner[::-1], values.T) for corner, values in self.fetch(box[::-1]))

        return replace(self, shape=self.shape[::-1], fetch=fetch)

    def squeezed(self, rank: int) -> "Tensor":
        """The tensor without a leading axis of 1, if it has one axis more than `rank`."""
        if len(self.shape) != rank + 1 or self.shape[0] != 1:
            return self

        def fetch(box: Box) -> list[Piece]:
            pieces = self.fetch((slice(0, 1), *box))
            return [(corner[1:], values[0]) for corner, values in pieces]

        return replace(self, shape=self.shape[1:], fetch=fetch)

    def chunks(self) -> Iterator["Tensor"]:
        """The tensor in runs of its first axis, each of bounded size."""
        if not self.shape:
            yield self
            return
        rows = max(1, _CHUNK_ITEMS // max(1, math.prod(self.shape[1:])))
        yield from (self[start : start + rows] for start in range(0, self.shape[0], rows))


def sliceable(
    file: AnyPath,
    shape: Sequence[int],
    dtype: Any,
    read: Callable[[Box], np.ndarray],
    *,
    quantized_bits: int | None = None,
) -> Tensor:
    """A tensor whose values in any box come from `read`."""

    def fetch(box: Box) -> list[Piece]:
        corner = (0,) * len(box)
        return [(corner, np.asarray(read(box)))]

    return Tensor(file, tuple(shape), np.dtype(dtype), fetch, quantized_bits)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The concatenation of tensors along an axis."""
    edges = [0, *accumulate(part.shape[axis] for part in parts)]

    def with_axis(values: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    def fetch(box: Box) -> list[Piece]:
        wanted = box[axis]
        pieces = []
        for part, edge in zip(parts, edges, strict=False):
            start = max(wanted.start, edge)
            stop = min(wanted.stop, edge + part.shape[axis])
            if start >= stop:
                continue
            box_in_part = with_axis(box, slice(start - edge, stop - edge))
            for corner, values in part.fetch(box_in_part):
                place = corner[axis] + start - wanted.start
                pieces.append((with_axis(corner, place), values))
        return pieces

    shape = with_axis(parts[0].shape, edges[-1])
    dtype = np.result_type(*(part.dtype for part in parts))
    return Tensor(parts[0].file, shape, dtype, fetch, parts[0].quantized_bits)


def summed(parts: Sequence[Tensor], divisor: int = 1) -> Tensor:
    """The sum of tensors over a divisor, in float32."""

    def read(box: Box) -> np.ndarray:
        terms = [part[box].read().astype(np.float64) for part in parts]  # so that the result is rounded once
        return np.asarray(np.sum(terms, 0) / divisor, np.float32)

    return sliceable(parts[0].file, parts[0].shape, np.float32, read)


def rounded(array: np.ndarray, dtype: str, name: str) -> np.ndarray:
    """An array in another type. `name` is for the refusal of values that overflow it."""
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        raise InputError(f"{name} has values too large for {dtype}. Use bfloat16.") from None


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal. One row is compared first, since most that differ do so at once."""
    rows = first[:1].read(), second[:1].read()  # kept, so that a tensor read whole for its checksum stays at hand
    if not np.array_equal(*rows):
        return False
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(np.array_equal(ours.read(), theirs.read()) for ours, theirs in pairs)
