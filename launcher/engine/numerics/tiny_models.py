"""Tiny random models, in which every feature of a family changes the result."""

from typing import Any

import ml_dtypes
import numpy as np

from launcher.config.families import FEATURES
from launcher.mesh.axes import VOCAB_LINE
from launcher.spec import Family, ModelSpec, TensorSpec
from launcher.storage import INT4, asked_storage

_HEAD_DIM = 32  # cuDNN's attention takes multiples of 8
_MOST_HEADS = 16
_GPT2: dict[str, Any] = {
    "windows": (None, None),
    "rotary_dims": 0,
    "activation": "gelu_tanh",
    "scaled_attention": True,
    "tied_head": True,
}
# What a family's usual config says, where it differs from GPT-2's.
_USUAL: dict[Family, dict[str, Any]] = {
    "gpt-neo": {"windows": (None, 7), "scaled_attention": False},
    "gpt-j": {"rotary_dims": 16, "tied_head": False},
    "codegen": {"rotary_dims": 32, "tied_head": False},
    "gpt-neox": {"rotary_dims": 8, "activation": "gelu_erf", "tied_head": False, "parallel_block": True},
}
# At `auto`, each type of matrix has a product of its own. Those that are not named here need float32.
_EXACT_TYPES = dict.fromkeys(["query", "key", "value", "mlp_in"], ml_dtypes.bfloat16) | {"mlp_out": np.float16}


def tiny_spec(family: Family, shards: int) -> ModelSpec:
    """A model of two layers, of which each of `shards` devices has a part."""
    heads = min(max(2, shards), _MOST_HEADS)
    return ModelSpec(
        family=family,
        layers=2,
        heads=heads,
        width=heads * _HEAD_DIM,
        mlp_width=128 * shards,
        vocab_size=2 * VOCAB_LINE * shards - 3,  # the last shard has padding
        context=128,
        norm_epsilon=1e-5,
        **_GPT2 | _USUAL.get(family, {}) | FEATURES[family],
    )


def tiny_weights(spec: ModelSpec, precision: str) -> dict[str, np.ndarray]:
    """Float32 tensors that the precision hardly changes, so that what differs from float64 is the arithmetic."""
    random = np.random.default_rng(0)
    weights = {}
    for name, tensor in spec.tensors().items():
        if len(tensor.shape) == 2:
            values = _matrix(random, name, tensor, spec, precision)
        else:
            mean = 1 if name.endswith(".weight") else 0
            values = random.normal(mean, 0.1, tensor.shape)
        weights[name] = np.asarray(values, np.float32)
    return weights


def _matrix(random: np.random.Generator, name: str, tensor: TensorSpec, spec: ModelSpec, precision: str) -> np.ndarray:
    role = name.split(".")[-2]
    deviation = tensor.shape[0] ** -0.5
    if role == "query":  # scores then spread alike, whether or not the model scales them
        deviation *= spec.head_dim**-0.5 / spec.attention_scale
    storage = asked_storage(precision, tensor.axes)
    if storage == INT4:
        integers = random.integers(INT4.lowest, INT4.highest, tensor.shape, endpoint=True)
        integers[:: INT4.group] = INT4.lowest  # so every group has the same scale
        scale = 2 ** np.round(np.log2(deviation / integers.std()))
        return np.asarray(scale * integers)
    values = random.normal(0, deviation, tensor.shape)
    if storage is None:
        return values.astype(_EXACT_TYPES.get(role, np.float32))
    return values if storage.group else values.astype(storage.name)
