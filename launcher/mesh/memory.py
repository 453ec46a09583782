"""Estimates of the bytes that each device holds."""

import math
from collections.abc import Mapping

from launcher.mesh.axes import share_size
from launcher.mesh.shapes import WorkShape
from launcher.spec import ModelSpec

_FLOAT32 = 4


def weight_bytes(spec: ModelSpec, item_bytes: Mapping[str, int], shards: int) -> int:
    """`item_bytes` is the width of each matrix's type. Biases and norms are always float32."""
    return sum(
        math.prod(share_size(spec, axis, shards) for axis in tensor.axes)
        * (item_bytes[name] if len(tensor.axes) > 1 else _FLOAT32)
        for name, tensor in spec.tensors().items()
    )


def working_bytes(spec: ModelSpec, shape: WorkShape, shards: int) -> int:
    """The key-value cache, and the activations of the largest step: one that scores a prompt."""
    features = share_size(spec, "heads", shards)
    cache = 2 * shape.slots * features * sum(map(shape.cache_length, spec.windows))
    scores = features // spec.head_dim * shape.capacity
    row = 2 * spec.vocab_size + 2 * spec.width + 4 * features + share_size(spec, "mlp", shards) + scores
    return _FLOAT32 * (cache + shape.prefill_rows * row)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{0 if count >= 1e7 else 1}f} MB"
