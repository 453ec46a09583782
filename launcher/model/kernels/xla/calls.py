"""Each operation in JAX's own terms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.mesh.shapes import PAGE
from launcher.model.batch import Batch
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.model.kernels.xla.decode_attention import DecodeMetadata, decode_attention
from launcher.model.kernels.xla.prefill_attention import PrefillMetadata, prefill_attention
from launcher.model.kernels.xla.products import Arithmetic, dequantize
from launcher.model.kv_cache import LayerCache
from launcher.model.rounding import round_matrix
from launcher.model.weights import LayerNorm, Linear
from launcher.spec import Activation
from launcher.storage import Storage
from launcher.util.copying import join_pieces

_EXACT = Arithmetic()


class XlaKernels:
    """The `Kernels` for any device."""

    spare_rows = 8
    is_dynamic = False

    def __init__(self, arithmetic: Arithmetic = _EXACT, loading_threads: int = 1) -> None:
        self._arithmetic = arithmetic
        self.operand_type = arithmetic.operand_type
        self.cache_type = arithmetic.operand_type
        self.native_types = arithmetic.native_types
        self.loading_threads = loading_threads
        self.identity = f"xla {arithmetic}"
        self.layout = f"xla, {arithmetic.native_types}"

    def padded_outputs(self, outputs: int) -> int:
        return outputs

    def prepare(self, storage: Storage) -> None:
        pass

    def pack(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        return join_pieces(pieces, (inputs, outputs), dtype, self.loading_threads)

    def pack_integers(self, integers: np.ndarray, scales: np.ndarray, storage: Storage) -> Any:
        if storage.bits == 4:  # each byte holds an input from either half of the group
            low, high = np.split(integers, 2, axis=1)
            integers = high << 4 | low & 15
        return integers, scales[:, None]

    def read_columns(self, layer: Linear, columns: np.ndarray) -> np.ndarray:
        return np.asarray(layer.weight[:, columns], np.float32)

    def quantize(self, layer: Linear, storage: Storage, means: np.ndarray, factors: np.ndarray) -> Any:
        integers, scales = round_matrix(np.asarray(layer.weight), storage, means, factors, self.loading_threads)
        return self.pack_integers(integers, scales, storage)

    def empty_cache(self, pages: int, heads: int, head_dim: int) -> LayerCache:
        zeros = jnp.zeros((pages, PAGE, heads, head_dim), self.cache_type)
        return LayerCache(zeros, zeros)

    def look_up(self, table: Linear, columns: Array) -> Array:
        own = jax.tree.map(lambda part: part[..., columns], table.weight)
        values = dequantize(own, table.storage) if table.storage.group else own.astype(jnp.float32)
        return jnp.transpose(values[: table.inputs])

    def normalize(self, x: Array, norm: LayerNorm, epsilon: float, num_tokens: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.mean(centred**2, -1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + epsilon) * norm.scale + norm.bias

    def linear(
        self,
        x: Array,
        layer: Linear,
        num_tokens: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        if layer.input_mean is not None:
            x = x - layer.input_mean
        if layer.input_scale is not None:
            x = x * layer.input_scale
        if layer.storage.group:
            y = self._arithmetic.integer_product(x, layer.weight, layer.storage)
        else:
            y = self._arithmetic.product(x, layer.weight)
        y = ACTIVATIONS[activation](y + layer.bias)
        return y if residual is None else y + residual

    def attention_metadata(self, batch: Batch, block_table: Array, window: int) -> DecodeMetadata | PrefillMetadata:
        assert batch.shape is not None
        kind = PrefillMetadata if batch.shape.is_prefill else DecodeMetadata
        return kind.of(batch, block_table, window, batch.shape)

    def attend(
        self, qkv: Array, cache: LayerCache, metadata: DecodeMetadata | PrefillMetadata, scale: float
    ) -> tuple[Array, LayerCache]:
        queries = qkv[:, 0] * scale
        cache = metadata.slots.store(cache, keys=qkv[:, 1], values=qkv[:, 2])
        if isinstance(metadata, DecodeMetadata):
            attended = decode_attention(queries, cache, metadata)
        else:
            attended = prefill_attention(queries, cache, metadata, self._arithmetic)
        return attended.reshape(len(qkv), -1), cache

    def map_rows(self, function: Callable[..., Any], num_tokens: Array, *rows: Any) -> Any:
        return jax.vmap(function)(*rows)
