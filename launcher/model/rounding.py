"""Rounds a matrix on the host to the nearest integers, with a scale for each group of inputs."""

from itertools import product

import ml_dtypes
import numpy as np

from launcher.storage import Storage
from launcher.util.sizes import ceil_div
from launcher.util.threads import run_in_threads

_TILE_COLUMNS = 4096  # a group's tile stays in a core's cache, and is still worth a thread's turn


def empty_integers(matrix: np.ndarray, storage: Storage) -> tuple[np.ndarray, np.ndarray]:
    """Zeros for a matrix's integers [groups, group, outputs] and its scales [groups, outputs]."""
    inputs, outputs = matrix.shape
    groups = ceil_div(inputs, storage.group)
    return np.zeros((groups, storage.group, outputs), np.int8), np.zeros((groups, outputs), ml_dtypes.bfloat16)


def smoothed(matrix: np.ndarray, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """(matrix - means) * factors as a new float32 array. Both are [inputs]."""
    values = matrix.astype(np.float32)
    with np.errstate(invalid="ignore"):
        values -= means[:, None]
        values *= factors[:, None]
    return values


def group_scales(values: np.ndarray, storage: Storage) -> np.ndarray:
    """The bfloat16 scale of each column of a group. A weight that is not finite lives on in its scale.

    It takes the largest weight, whatever its sign, to the lowest integer, since the negative ones reach one further.
    """
    lowest = values.min(0)
    highest = values.max(0)
    peak = np.where(highest > -lowest, highest, lowest)
    scales: np.ndarray = (peak / storage.lowest).astype(ml_dtypes.bfloat16)
    return scales


def inverse_of(scales: np.ndarray) -> np.ndarray:
    scales = scales.astype(np.float32)
    inverse: np.ndarray = 1 / np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales)
    return inverse


def nearest_integers(values: np.ndarray, inverse_scales: np.ndarray, storage: Storage) -> np.ndarray:
    """The integers, as floats, that come nearest to the values under their scales."""
    integers: np.ndarray = values * inverse_scales
    np.rint(integers, out=integers)
    return integers.clip(storage.lowest, storage.highest, out=integers)


def round_matrix(
    matrix: np.ndarray, storage: Storage, means: np.ndarray, factors: np.ndarray, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """The integers and scales of (matrix - means) * factors."""
    integers, scales = empty_integers(matrix, storage)

    def round_tile(tile: tuple[int, int]) -> None:
        group, first_column = tile
        rows = slice(group * storage.group, (group + 1) * storage.group)
        columns = slice(first_column, first_column + _TILE_COLUMNS)
        values = smoothed(matrix[rows, columns], means[rows], factors[rows])
        with np.errstate(invalid="ignore"):
            own_scales = group_scales(values, storage)
            scales[group, columns] = own_scales
            integers[group, : len(values), columns] = nearest_integers(values, inverse_of(own_scales), storage)

    run_in_threads(round_tile, product(range(len(scales)), range(0, matrix.shape[1], _TILE_COLUMNS)), threads)
    return integers, scales
