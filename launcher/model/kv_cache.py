"""The layout of the key-value cache on one device."""

from dataclasses import dataclass

from jax import Array
from jax.tree_util import register_dataclass


@register_dataclass
@dataclass(frozen=True)
class LayerCache:
    """A layer's pool of pages, [pages, ...] in the kernels' own type and layout. A block table says whose each is."""

    keys: Array
    values: Array


KVCache = list[LayerCache | None]  # None for a layer without attention
