"""The narrowest type that holds a matrix exactly."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

_CHUNK_ITEMS = 1 << 20


def exact_types(arrays: Sequence[np.ndarray]) -> set[str]:
    """16-bit types that hold every value exactly. The search ends at the first, unless `arrays` is empty."""
    if not arrays:
        return {"bfloat16", "float16"}
    if all(array.dtype == arrays[0].dtype and array.itemsize == 2 for array in arrays):
        return {arrays[0].dtype.name}

    def every_chunk(holds: Callable[[np.ndarray], bool]) -> bool:
        return all(holds(chunk.astype(np.float32, copy=False)) for array in arrays for chunk in _chunks(array))

    if every_chunk(_fits_bfloat16):
        return {"bfloat16"}
    return {"float16"} if every_chunk(_fits_float16) else set()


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
