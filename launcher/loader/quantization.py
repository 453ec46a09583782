"""Turns one device's matrices, still on the host, into integers."""

from dataclasses import replace
from typing import Any

import numpy as np

from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Linear
from launcher.storage import INT8, STORAGES, Storage

_SAMPLED_COLUMNS = 512
_NARROWEST_SPREAD = 1 / 16  # of the median. Any less, and a token that was added untrained would lose its precision.


def quantize_linear(layer: Linear, storage: Storage, kernels: Kernels) -> Linear:
    zeros = np.zeros(layer.weight.shape[-2], np.float32)
    return replace(layer, weight=kernels.quantize(layer, storage, zeros, zeros + 1), storage=storage)


def quantize_embedding(layer: Linear, kernels: Kernels) -> Embedding:
    """Standardises each feature first. A few of GPT-2's hardly differ between tokens, yet meet activations 500
    times the usual size: rounded as they are, they change one likeliest token in ten."""
    sample = kernels.some_columns(layer, _SAMPLED_COLUMNS).astype(np.float32)
    sample = sample[:, sample.any(0)] if sample.any() else sample  # without the padding
    with np.errstate(invalid="ignore"):  # a weight that is not finite stops the run at its logits
        centre, deviation = sample.mean(1), sample.std(1)
    spread: Any = np.maximum(deviation, _NARROWEST_SPREAD * (np.median(deviation) or np.float32(1)))
    column = kernels.lay_out([((0, 0), centre[:, None])], len(centre), 1, centre.dtype)
    no_bias: Any = np.zeros(kernels.padded_outputs(1), np.float32)
    return Embedding(
        replace(layer, weight=kernels.quantize(layer, INT8, centre, 1 / spread), storage=INT8),
        Linear(column, no_bias, 1, STORAGES["float32"]),
        spread,
    )
