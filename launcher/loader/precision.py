"""The narrowest type that holds a matrix exactly, and of those the one that the device multiplies."""

from collections.abc import Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

from launcher.storage import HALF_TYPES

_CHUNK_ITEMS = 1 << 20


def exact_types(arrays: Sequence[np.ndarray], native_types: Sequence[str] = HALF_TYPES) -> set[str]:
    """16-bit types that hold every value exactly, for a device that multiplies `native_types`.

    If it multiplies both, the search ends at the first. Otherwise the other type is still worth knowing: it halves the
    memory, and another process's values may fit no other.
    """
    if not arrays:
        return set(HALF_TYPES)

    def holds(dtype: str) -> bool:
        if all(array.dtype.name == dtype for array in arrays):
            return True
        fits = _fits_bfloat16 if dtype == "bfloat16" else _fits_float16
        return all(fits(chunk.astype(np.float32, copy=False)) for array in arrays for chunk in _chunks(array))

    stored = floating_type(array.dtype for array in arrays)
    if stored in native_types:
        return {stored}
    if set(native_types) != set(HALF_TYPES):
        return set(filter(holds, HALF_TYPES))
    first = next(filter(holds, HALF_TYPES), None)
    return {first} if first else set()


def best_type(exact: set[str], native_types: Sequence[str]) -> str:
    """The type to keep a matrix in, given the 16-bit types that hold it: if possible, one that is multiplied."""
    return min(exact & set(native_types) or exact, default="float32")


def _fits_bfloat16(values: np.ndarray) -> bool:
    used_bits = np.bitwise_or.reduce(values.view(np.uint32), axis=None)
    return not used_bits & 0xFFFF


def _fits_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float16), values)


def as_exact_type(array: np.ndarray, dtype: str) -> np.ndarray:
    if (array.dtype.name, dtype) == ("float32", "bfloat16"):
        return np.asarray(array[..., None].view(ml_dtypes.bfloat16)[..., 1])  # the high halves, with no copy
    return array.astype(dtype, copy=False)


def floating_type(stored: Iterable[np.dtype]) -> str:
    """A type that the kernels read, and that loses nothing of these."""
    names = {dtype.name for dtype in stored}
    return min(names) if names in ({"bfloat16"}, {"float16"}) else "float32"


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """An array's parts in memory order, and one row first, since most checks fail at once."""
    matrix = np.atleast_2d(array)
    matrix = matrix.T if matrix.strides[0] < matrix.strides[1] else matrix
    yield matrix[:1]
    rows = max(1, _CHUNK_ITEMS // matrix.shape[1])
    yield from (matrix[start : start + rows] for start in range(1, len(matrix), rows))
