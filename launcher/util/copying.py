"""Copies between layouts. NumPy transposes with a cache miss for each value, and copies bfloat16 value by value."""

import numpy as np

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
