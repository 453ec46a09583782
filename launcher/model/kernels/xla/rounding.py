"""Rounds a matrix on the host to the integers that `products` multiplies."""

from itertools import product

import ml_dtypes
import numpy as np

from launcher.storage import Storage
from launcher.util.sizes import ceil_div
from launcher.util.threads import run_in_threads

_TILE_COLUMNS = 4096  # a group's tile stays in a core's cache, and is still worth a thread's turn


def quantize(
    matrix: np.ndarray, storage: Storage, means: np.ndarray, factors: np.ndarray, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """(matrix - means) * factors, as bytes [groups, bytes of a group, outputs] and scales [groups, 1, outputs]."""
    inputs, outputs = matrix.shape
    groups = ceil_div(inputs, storage.group)
    packed = np.empty((groups, storage.group * storage.bits // 8, outputs), np.int8)
    scales = np.empty((groups, 1, outputs), ml_dtypes.bfloat16)
    highest = int(storage.largest)

    def round_tile(tile: tuple[int, int]) -> None:
        group, first_column = tile
        rows = slice(group * storage.group, (group + 1) * storage.group)
        columns = slice(first_column, first_column + _TILE_COLUMNS)
        values = matrix[rows, columns].astype(np.float32)
        integers = np.zeros((storage.group, values.shape[1]), np.int8)
        with np.errstate(invalid="ignore"):  # a weight that is not finite lives on in its scale
            values -= means[rows, None]
            values *= factors[rows, None]
            scales[group, 0, columns] = np.abs(values).max(0) / storage.largest
            scale = scales[group, 0, columns].astype(np.float32)
            values /= np.where(scale, scale, 1)
            np.rint(values, out=values)
            integers[: len(values)] = values.clip(-highest - 1, highest, out=values)
        if storage.bits == 4:  # each byte holds an input from either half of the group
            low, high = np.split(integers, 2)
            integers = high << 4 | low & 15
        packed[group, :, columns] = integers

    run_in_threads(round_tile, product(range(groups), range(0, outputs, _TILE_COLUMNS)), threads)
    return packed, scales
