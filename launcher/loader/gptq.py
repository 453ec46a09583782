"""Rounds a matrix one input at a time, and has the later inputs make up for each one's error.

The method is GPTQ (Frantar and others, 2022), within each block of the inputs' covariance.
"""

from itertools import product

import numpy as np

from launcher.loader.statistics import InputStatistics
from launcher.mesh.calibration import TILE_COLUMNS
from launcher.model.rounding import empty_integers, group_scales, inverse_of, nearest_integers, smoothed
from launcher.storage import Storage
from launcher.util.threads import map_in_threads, run_in_threads

_DAMPING = 0.05  # the share of each variance that is taken to be noise, since other text will differ


def round_with_feedback(
    matrix: np.ndarray,
    storage: Storage,
    means: np.ndarray,
    factors: np.ndarray,
    statistics: InputStatistics,
    threads: int,
) -> tuple[np.ndarray, np.ndarray]:
    """As `round_matrix`, for inputs that have these statistics before they are divided by the factors."""
    integers, scales = empty_integers(matrix, storage)
    variances = np.square(statistics.deviation / factors, dtype=np.float64)

    def feedback_of(block: int) -> np.ndarray:
        rows = statistics.blocks[block]
        covariance = statistics.covariance(block) / np.outer(factors[rows], factors[rows])
        return _feedback(covariance, variances[rows])

    feedbacks = list(map_in_threads(feedback_of, range(len(statistics.blocks)), threads))

    def round_tile(tile: tuple[int, int]) -> None:
        block, first_column = tile
        rows = statistics.blocks[block]
        columns = slice(first_column, first_column + TILE_COLUMNS)
        groups = slice(rows.start // storage.group, None)
        values = smoothed(matrix[rows, columns], means[rows], factors[rows])
        with np.errstate(invalid="ignore"):  # a weight that is not finite lives on in its scale
            _round_block(values, feedbacks[block], storage, integers[groups, :, columns], scales[groups, columns])

    tiles = product(range(len(feedbacks)), range(0, matrix.shape[1], TILE_COLUMNS))
    run_in_threads(round_tile, tiles, threads)
    return integers, scales


def _feedback(covariance: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """A float32 matrix whose [j, i] is how much of input i's rounding error to take from a later input j."""
    damped = covariance + np.diag(_DAMPING * np.maximum(covariance.diagonal(), variances))
    if not np.isfinite(damped).all():
        return np.zeros(covariance.shape, np.float32)
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    return np.asarray(factor / factor.diagonal(), np.float32)


def _round_block(
    values: np.ndarray, feedback: np.ndarray, storage: Storage, integers: np.ndarray, scales: np.ndarray
) -> None:
    """Fills the first groups of `integers` and `scales`. Each row of `values` turns into its error once it is done."""
    for group, start in enumerate(range(0, len(values), storage.group)):
        stop = min(start + storage.group, len(values))
        values[start:stop] -= feedback[start:stop, :start] @ values[:start]
        scales[group] = group_scales(values[start:stop], storage)
        scale = scales[group].astype(np.float32)
        inverse = inverse_of(scale)
        for index in range(start, stop):
            row = values[index]
            row -= feedback[index, start:index] @ values[start:index]
            nearest = nearest_integers(row, inverse, storage)
            integers[group, index - start] = nearest
            nearest *= scale
            row -= nearest
