"""Copies between layouts. NumPy transposes with a cache miss for each value, and copies bfloat16 value by value."""

import numpy as np

_ROWS, _COLUMNS = 512, 256  # of a block that stays in cache
_PADDING = 32  # rows that lie a power of two apart would share the same few cache lines


def copy_values(source: np.ndarray, target: np.ndarray) -> None:
    """Into an array of the same shape and type, whose rows are contiguous."""
    assert source.dtype == target.dtype
    source, target = (array.view(f"u{source.itemsize}") for array in (source, target))
    if source.ndim != 2 or source.strides[0] >= source.strides[1]:
        target[...] = source
        return
    scratch = np.empty((_COLUMNS, _ROWS + _PADDING), source.dtype).T
    for row in range(0, source.shape[0], _ROWS):
        for column in range(0, source.shape[1], _COLUMNS):
            box = slice(row, row + _ROWS), slice(column, column + _COLUMNS)
            block = scratch[: source[box].shape[0], : source[box].shape[1]]
            block[...] = source[box]
            target[box] = block
