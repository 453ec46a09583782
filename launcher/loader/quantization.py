"""Turns one device's matrices, still on the host, into integers."""

from dataclasses import replace
from typing import Any

import numpy as np

from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Linear
from launcher.storage import INT8, STORAGES, Storage

_SAMPLED_COLUMNS = 512
_LEAST_STD = 1 / 16  # of the median. Any less, and a token that was added untrained would lose its precision.


def quantize_linear(layer: Linear, storage: Storage, kernels: Kernels) -> Linear:
    inputs = layer.weight.shape[-2]
    weight = kernels.quantize(layer, storage, np.zeros(inputs, np.float32), np.ones(inputs, np.float32))
    return replace(layer, weight=weight, storage=storage)


def quantize_embedding(layer: Linear, kernels: Kernels) -> Embedding:
    """An int8 table, with each feature standardized first.

    A few of GPT-2's features hardly differ between tokens, yet meet activations 500 times the usual size: rounded as
    they are, they change one likeliest token in ten.
    """
    sample = kernels.sample_columns(layer, _SAMPLED_COLUMNS).astype(np.float32)
    if sample.any():
        sample = sample[:, sample.any(0)]  # without the padding
    with np.errstate(invalid="ignore"):  # a weight that is not finite stops the run at its logits
        mean = sample.mean(1)
        std: Any = sample.std(1)
    std = np.maximum(std, _LEAST_STD * (np.median(std) or np.float32(1)))
    weight = kernels.quantize(layer, INT8, mean, 1 / std)
    mean_column = kernels.pack([((0, 0), mean[:, None])], len(mean), 1, mean.dtype)
    no_bias: Any = np.zeros(kernels.padded_outputs(1), np.float32)
    return Embedding(
        replace(layer, weight=weight, storage=INT8), Linear(mean_column, no_bias, 1, STORAGES["float32"]), std
    )
