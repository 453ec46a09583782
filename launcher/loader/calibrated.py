"""Turns one device's matrices into integers by the statistics of their inputs.

The mean input meets the exact weights, once, and its product joins the bias. Only the rest meets the integers, so
neither's rounding errors add up to a bias of their own, and what is left of an input mostly fits 8 bits.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from launcher.checkpoints.computed import row_runs
from launcher.devices.cpu import usable_cores
from launcher.loader.gptq import round_with_feedback
from launcher.loader.quantization import as_column, row_moments, sampled_columns
from launcher.loader.statistics import InputStatistics
from launcher.model.kernels import Kernels
from launcher.model.rounding import smoothed
from launcher.model.weights import Embedding, Linear
from launcher.storage import INT8, Storage

# A row of inputs with more than this many times the usual sum of squares, as at a first position, is an outlier.
_USUAL_ROWS = 4
# Rounding inputs to 8 bits adds this share of their variance: a group's peak is about 3.3 deviations, and 127 steps.
_ROUNDING_NOISE = (3.3 / 127) ** 2 / 12
# The most variance, in squared nats, that it may add to a logit: little beside what the layers' rounding adds.
_MOST_LOGIT_NOISE = {"int8": 0.002, "int4": 0.05}


@dataclass(frozen=True)
class CalibratedRounding:
    """Rounds one matrix, whose `weight` is a plain array [inputs, outputs]."""

    layer: Linear
    statistics: InputStatistics
    kernels: Kernels

    def linear(self, storage: Storage) -> Linear:
        """Each input is scaled so that it and its weights share its size evenly, as in SmoothQuant and AWQ."""
        _, std = self._row_moments()
        factors = np.sqrt(self.statistics.deviation / std)
        usual_squares = np.sum(self.statistics.ordinary_variance / factors**2)
        return self._rounded(storage, np.zeros_like(factors), factors, _USUAL_ROWS * usual_squares)

    def head(self, precision: str) -> Embedding:
        """As `quantize_embedding`, since it may be looked up too. Its inputs' squares sum to a logit's variance."""
        mean, std = self._row_moments()
        linear = self._rounded(INT8, mean, 1 / std, _MOST_LOGIT_NOISE[precision] / _ROUNDING_NOISE)
        return Embedding(linear, as_column(mean, self.kernels))

    def _row_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return row_moments(self.layer.weight[:, sampled_columns(self.layer.outputs)].astype(np.float32))

    def _rounded(self, storage: Storage, means: np.ndarray, factors: np.ndarray, narrow_limit: float) -> Linear:
        """The layer whose weights are (weight - means), stored times the factors."""
        matrix = self.layer.weight
        integers, scales = round_with_feedback(matrix, storage, means, factors, self.statistics, usable_cores())
        input_mean: Any = self.statistics.mean
        input_scale: Any = 1 / factors
        limit: Any = np.full(1, narrow_limit, np.float32)
        bias: Any = np.array(self.layer.bias, np.float64)
        ones = np.ones_like(means)
        with np.errstate(invalid="ignore"):
            for rows in row_runs(*matrix.shape):
                bias[: self.layer.outputs] += input_mean[rows] @ smoothed(matrix[rows], means[rows], ones[rows])
        return replace(
            self.layer,
            weight=self.kernels.pack_integers(integers, scales, storage),
            bias=bias.astype(np.float32),
            storage=storage,
            input_mean=input_mean,
            input_scale=input_scale,
            narrow_limit=limit,
        )
