"""The layout of the key-value cache on one device."""

from dataclasses import dataclass

from jax import Array
from jax.tree_util import register_dataclass


@register_dataclass
@dataclass(frozen=True)
class LayerCache:
    """[slots, heads, ...] in the kernels' own type and layout. Position p lies at p modulo the cache's length."""

    keys: Array
    values: Array


KVCache = list[LayerCache | None]  # None for a layer without attention
