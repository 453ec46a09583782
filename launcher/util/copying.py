"""Copies between layouts. NumPy transposes with a cache miss for each value, and copies bfloat16 value by value."""

from collections.abc import Iterable

import numpy as np

from launcher.util.threads import run_in_threads

# A block of this size stays in cache.
_ROWS = 512
_COLUMNS = 256
_PADDING = 32  # rows that lie a power of two apart would share the same few cache lines


def copy_values(source: np.ndarray, target: np.ndarray) -> None:
    """Copies an array into another of the same shape and type, whose rows are contiguous."""
    assert source.dtype == target.dtype
    unsigned = f"u{source.itemsize}"
    source = source.view(unsigned)
    target = target.view(unsigned)
    if source.ndim != 2 or source.strides[0] >= source.strides[1]:
        target[...] = source
        return
    scratch = np.empty((_COLUMNS, _ROWS + _PADDING), source.dtype).T
    for row in range(0, source.shape[0], _ROWS):
        for column in range(0, source.shape[1], _COLUMNS):
            box = slice(row, row + _ROWS), slice(column, column + _COLUMNS)
            height, width = source[box].shape
            block = scratch[:height, :width]
            block[...] = source[box]
            target[box] = block


def join_pieces(
    pieces: Iterable[tuple[tuple[int, ...], np.ndarray]], shape: tuple[int, int], dtype: np.dtype, threads: int
) -> np.ndarray:
    """The matrix that has these pieces, each from its first row and column on, and zeros elsewhere."""
    matrix = np.zeros(shape, dtype)

    def copy(piece: tuple[tuple[int, ...], np.ndarray]) -> None:
        (row, column), values = piece
        copy_values(values, matrix[row : row + values.shape[0], column : column + values.shape[1]])

    run_in_threads(copy, pieces, threads)
    return matrix
