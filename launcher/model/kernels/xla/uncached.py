"""The XLA kernels for a step of whole sequences of one length, which needs no cache."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from launcher.model.batch import Batch
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kernels.xla.prefill_attention import masked_attention
from launcher.model.kv_cache import LayerCache


class UncachedKernels(XlaKernels):
    def attention_metadata(self, batch: Batch, block_table: Array, window: int) -> Any:
        positions = jnp.arange(len(batch.positions) // len(block_table))
        ages = positions[:, None] - positions
        return (ages >= 0) & (ages < window)

    def attend(self, qkv: Array, cache: LayerCache, metadata: Any, scale: float) -> tuple[Array, LayerCache]:
        """The metadata is the mask [queries, keys] of every sequence. The cache is left as it is."""
        queries, keys, values = jnp.unstack(qkv.reshape(-1, len(metadata), *qkv.shape[1:]), axis=2)
        keys = keys.astype(self.cache_type)
        values = values.astype(self.cache_type)
        attended = masked_attention(queries * scale, keys, values, metadata[None, None], self._arithmetic)
        return attended.reshape(len(qkv), -1), cache
