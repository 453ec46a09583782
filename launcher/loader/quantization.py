"""Turns one device's matrices, still on the host, into the nearest integers. It needs to know nothing of the inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from launcher.loader.statistics import at_least
from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Linear
from launcher.storage import INT8, STORAGES, Storage
from launcher.util.sizes import ceil_div

_SAMPLED_COLUMNS = 512
_LEAST_STD = 1 / 16  # of the median. Any less, and a token that was added untrained would lose its precision.


def quantize_linear(layer: Linear, storage: Storage, kernels: Kernels) -> Linear:
    weight = kernels.quantize(layer, storage, np.zeros(layer.inputs, np.float32), np.ones(layer.inputs, np.float32))
    return replace(layer, weight=weight, storage=storage)


def quantize_embedding(layer: Linear, kernels: Kernels) -> Embedding:
    """An int8 table, with each feature standardized first.

    A few of GPT-2's features hardly differ between tokens, yet meet activations 500 times the usual size: rounded as
    they are, they change one likeliest token in ten.
    """
    mean, std = row_moments(kernels.read_columns(layer, sampled_columns(layer.outputs)))
    weight = kernels.quantize(layer, INT8, mean, 1 / std)
    return Embedding(replace(layer, weight=weight, storage=INT8, input_scale=std), as_column(mean, kernels))


def sampled_columns(outputs: int) -> np.ndarray:
    return np.arange(0, outputs, ceil_div(outputs, _SAMPLED_COLUMNS))


def row_moments(sample: np.ndarray) -> tuple[Any, Any]:
    """The mean and the standard deviation of each row of some float32 columns. The latter is never zero."""
    if sample.any():
        sample = sample[:, sample.any(0)]  # without the padding
    with np.errstate(invalid="ignore"):  # a weight that is not finite stops the run at its logits
        return sample.mean(1), at_least(sample.std(1), _LEAST_STD)


def as_column(values: np.ndarray, kernels: Kernels) -> Linear:
    weight = kernels.pack([((0, 0), values[:, None])], len(values), 1, values.dtype)
    no_bias: Any = np.zeros(kernels.padded_outputs(1), np.float32)
    return Linear(weight, no_bias, len(values), 1, STORAGES["float32"])
