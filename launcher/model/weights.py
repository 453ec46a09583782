"""The model's weights, as pytrees. Shapes are those that one device sees."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array
from jax.tree_util import register_dataclass

from launcher.storage import Storage


@register_dataclass
@dataclass(frozen=True)
class Linear:
    """((x - input_mean) * input_scale) @ weight + bias. Only a matrix of integers has the first two."""

    weight: Any  # [inputs, outputs] in the kernels' own layout: one array or several
    bias: Array  # float32, padded as the kernels pad the outputs
    inputs: int = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    storage: Storage = field(metadata={"static": True})
    input_mean: Array | None = None  # [inputs]
    input_scale: Array | None = None  # [inputs]
    # [1]: the largest sum of squares of a row of scaled inputs that 8 bits serve. With none, every row needs more.
    narrow_limit: Array | None = None


@register_dataclass
@dataclass(frozen=True)
class Embedding:
    """A matrix [width, entries]. With a mean, it is `mean + linear.input_scale * linear.weight`."""

    linear: Linear
    mean: Linear | None = None  # [width, 1]


@register_dataclass
@dataclass(frozen=True)
class LayerNorm:
    scale: Array  # [width]
    bias: Array  # [width]


@register_dataclass
@dataclass(frozen=True)
class Attention:
    norm: LayerNorm | None
    qkv_proj: Linear  # this device's queries, then its keys, then its values
    out_proj: Linear
    scale: Array | None  # [1]: what the output is multiplied by, with rezero


@register_dataclass
@dataclass(frozen=True)
class Mlp:
    norm: LayerNorm | None
    up_proj: Linear | None  # None where it follows the values in attention's qkv_proj
    down_proj: Linear
    scale: Array | None  # [1]: what the output is multiplied by, with rezero or macaron


@register_dataclass
@dataclass(frozen=True)
class Layer:
    macaron: Mlp | None
    attention: Attention | None
    mlp: Mlp


@register_dataclass
@dataclass(frozen=True)
class Weights:
    embedding: Embedding  # [width, vocabulary]
    embedding_bias: Array | None  # [width], added to every embedding
    positions: Embedding | None  # [width, context]; absent with rotary positions
    rope_cos_sin: Array | None  # [2, context, rotary_dims / 2]; absent with learnt positions
    layers: list[Layer]
    final_norm: LayerNorm | None
    head: Embedding | None  # absent when the embedding serves
    soft_prompt: Array | None = None  # [width, virtual_tokens]: the embeddings of the first positions

    @property
    def output_head(self) -> Embedding:
        """The matrix that gives the logits: the model's own head, or its embedding where the two are tied."""
        return self.head or self.embedding


def is_linear(part: object) -> bool:
    return isinstance(part, Linear)


def linears_in(weights: object) -> list[Linear]:
    """The matrices in any part of the weights."""
    return list(filter(is_linear, jax.tree.leaves(weights, is_leaf=is_linear)))
