"""The mean and the covariance of a matrix's inputs, gathered a few rows at a time."""

import numpy as np

from launcher.devices.cpu import usable_cores
from launcher.util.threads import run_in_threads

_LEAST_DEVIATION = 1 / 4  # of the median. An input that was nearly constant in this text may not be in another.


class InputStatistics:
    """The covariance is kept only within blocks of consecutive inputs, so that it grows only as their number does."""

    def __init__(self, inputs: int, block: int) -> None:
        self.blocks = [slice(start, min(start + block, inputs)) for start in range(0, inputs, block)]
        self._count = 0
        # Moments are taken about the first rows' mean. About zero, a large mean would leave float32 no digits.
        self._origin = np.zeros(inputs, np.float32)
        self._sums = np.zeros(inputs)
        self._squares = np.zeros(inputs)
        self._products = [np.zeros((rows.stop - rows.start,) * 2, np.float32) for rows in self.blocks]

    def add(self, ordinary: np.ndarray, outliers: np.ndarray) -> None:
        """Takes float32 [rows, inputs]. The outliers are left out of the mean."""
        if not self._count and len(ordinary):
            self._origin = ordinary.mean(0)
        rows = np.concatenate([ordinary, outliers]) - self._origin
        centred = rows[: len(ordinary)]
        self._count += len(centred)
        self._sums += centred.sum(0)
        self._squares += np.einsum("ri,ri->i", centred, centred)

        def add_products(index: int) -> None:
            own = rows[:, self.blocks[index]]
            self._products[index] += own.T @ own

        run_in_threads(add_products, range(len(self.blocks)), usable_cores())

    @property
    def mean(self) -> np.ndarray:
        mean: np.ndarray = self._origin + self._sums / max(self._count, 1)
        return mean.astype(np.float32)

    @property
    def ordinary_variance(self) -> np.ndarray:
        return self._squares / max(self._count, 1)

    @property
    def deviation(self) -> np.ndarray:
        """Each input's standard deviation, with the outliers. It is never zero."""
        squares = np.concatenate([products.diagonal() for products in self._products])
        return at_least(np.sqrt(squares / max(self._count, 1)), _LEAST_DEVIATION)

    def covariance(self, block: int) -> np.ndarray:
        return self._products[block] / np.float64(max(self._count, 1))


def at_least(sizes: np.ndarray, share: float) -> np.ndarray:
    """The sizes as float32, with none under a share of the median of those that are positive."""
    positive = sizes[sizes > 0]
    least = share * np.median(positive) if len(positive) else 1
    return np.asarray(np.maximum(sizes, least), np.float32)
