"""The type that a matrix is kept in: the narrowest exact one, or the lossy one that was asked for."""

from collections.abc import Callable, Iterator, Sequence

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

    if every_chunk(lambda chunk: not np.bitwise_or.reduce(chunk.view(np.uint32), axis=None) & 0xFFFF):
        return {"bfloat16"}
    with np.errstate(over="ignore"):
        return {"float16"} if every_chunk(lambda chunk: np.array_equal(chunk.astype(np.float16), chunk)) else set()


def as_exact_type(array: np.ndarray, dtype: str) -> np.ndarray:
    if (array.dtype.name, dtype) == ("float32", "bfloat16"):
        return np.asarray(array[..., None].view(ml_dtypes.bfloat16)[..., 1])  # the high halves, with no copy
    return array.astype(dtype, copy=False)


def column_peaks(matrix: np.ndarray) -> np.ndarray:
    step = max(1, _CHUNK_ITEMS // len(matrix))
    blocks = (matrix[:, start : start + step].astype(np.float32) for start in range(0, matrix.shape[1], step))
    return np.concatenate([np.abs(block).max(0) for block in blocks])


def quantised(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """int8, with a scale for each column."""
    result, step = np.empty_like(matrix, np.int8), max(1, _CHUNK_ITEMS // len(matrix))
    with np.errstate(invalid="ignore"):  # a weight that is not finite lives on in its scale
        for part in (slice(start, start + step) for start in range(0, matrix.shape[1], step)):
            result[:, part] = np.rint(matrix[:, part].astype(np.float32) / np.where(scales[part], scales[part], 1))
    return result


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """In memory order, and one row first, since most checks fail at once."""
    matrix = np.atleast_2d(array)
    matrix = matrix.T if matrix.strides[0] < matrix.strides[1] else matrix
    yield matrix[:1]
    rows = max(1, _CHUNK_ITEMS // matrix.shape[1])
    yield from (matrix[start : start + rows] for start in range(1, len(matrix), rows))
