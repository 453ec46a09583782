"""The pytrees that the transformer works on. Shapes are those that one device sees."""

from dataclasses import dataclass, field
from typing import Any

from jax import Array
from jax.tree_util import register_dataclass

from launcher.storage import Storage


@register_dataclass
@dataclass(frozen=True)
class Linear:
    weight: Any  # [inputs, outputs] in the kernels' own layout: one array or several
    bias: Array  # float32, padded as the kernels pad the outputs
    outputs: int = field(metadata={"static": True})
    storage: Storage = field(metadata={"static": True})


@register_dataclass
@dataclass(frozen=True)
class Embedding:
    """A matrix [width, entries], which is `centre + spread * linear` where those two are given."""

    linear: Linear
    centre: Linear | None = None  # [width, 1]
    spread: Array | None = None  # [width]


@register_dataclass
@dataclass(frozen=True)
class LayerNorm:
    gain: Array  # [width]
    bias: Array  # [width]


@register_dataclass
@dataclass(frozen=True)
class Branch:
    """What a layer adds to its input: attention, or an MLP."""

    norm: LayerNorm | None
    inward: Linear  # for attention: this device's queries, then its keys, then its values
    outward: Linear
    gain: Array | None  # [1]


@register_dataclass
@dataclass(frozen=True)
class Layer:
    macaron: Branch | None
    attention: Branch | None
    mlp: Branch


@register_dataclass
@dataclass(frozen=True)
class Weights:
    embedding: Embedding  # [width, vocabulary]
    shift: Array | None  # [width], added to every embedding
    positions: Embedding | None  # [width, context]; absent with rotary positions
    turns: Array | None  # `rotary_table`; absent with learnt positions
    layers: list[Layer]
    final_norm: LayerNorm | None
    head: Embedding | None  # absent when the embedding serves
