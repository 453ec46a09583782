"""Each operation in plain JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.model.batch import Batch
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.model.kernels.xla.attention import attend_in_place
from launcher.model.kernels.xla.products import Arithmetic, widened
from launcher.model.kv_cache import LayerCache
from launcher.model.weights import LayerNorm, Linear
from launcher.spec import Activation
from launcher.storage import Storage
from launcher.util.copying import copy_values

_EXACT = Arithmetic()


class XlaKernels:
    spare_rows = 1

    def __init__(self, arithmetic: Arithmetic = _EXACT, worth_a_branch: float = math.inf) -> None:
        self._arithmetic, self._worth_a_branch = arithmetic, worth_a_branch
        self.cache_type, self.identity = arithmetic.operand_type, f"plain {arithmetic} {worth_a_branch}"

    def padded_outputs(self, outputs: int) -> int:
        return outputs

    def lay_out(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        matrix = np.zeros((inputs, outputs), dtype)
        for (row, column), values in pieces:
            copy_values(values, matrix[row : row + values.shape[0], column : column + values.shape[1]])
        return matrix

    def some_columns(self, layer: Linear, count: int) -> np.ndarray:
        return np.asarray(layer.weight[:, :: -(-layer.outputs // count)])

    def quantize(self, layer: Linear, storage: Storage, centre: np.ndarray, factor: np.ndarray) -> Any:
        matrix = layer.weight
        starts, highest = range(0, len(matrix), storage.group), int(storage.largest)
        whole = np.zeros((len(starts), storage.group, matrix.shape[1]), np.int8)
        scales = np.zeros((len(starts), 1, matrix.shape[1]), jnp.bfloat16)
        with np.errstate(invalid="ignore"):  # a weight that is not finite lives on in its scale
            for group, inputs in enumerate(slice(start, start + storage.group) for start in starts):
                values = (matrix[inputs].astype(np.float32) - centre[inputs, None]) * factor[inputs, None]
                scales[group] = np.abs(values).max(0) / storage.largest
                scale = scales[group].astype(np.float32)
                whole[group, : len(values)] = np.rint(values / np.where(scale, scale, 1)).clip(-highest - 1, highest)
        if storage.bits == 4:  # each byte holds an input from either half of the group
            low, high = np.split(whole, 2, 1)
            whole = high << 4 | low & 15
        return whole, scales

    def empty_cache(self, slots: int, heads: int, length: int, head_dim: int) -> LayerCache:
        return LayerCache(*[jnp.zeros((slots, heads, length, head_dim), self.cache_type)] * 2)

    def look_up(self, table: Linear, columns: Array) -> Array:
        own = jax.tree.map(lambda part: part[..., columns], table.weight)
        return jnp.transpose(widened(own, table.storage) if table.storage.group else own.astype(jnp.float32))

    def normalize(self, x: Array, norm: LayerNorm, epsilon: float, num_tokens: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + epsilon) * norm.gain + norm.bias

    def linear(
        self,
        x: Array,
        layer: Linear,
        num_tokens: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        arithmetic, weight, storage = self._arithmetic, layer.weight, layer.storage
        y = arithmetic.integer_product(x, weight, storage) if storage.group else arithmetic.product(x, weight)
        y = ACTIVATIONS[activation](y + layer.bias)
        return y if residual is None else y + residual

    def attend(
        self, qkv: Array, cache: LayerCache, batch: Batch, window: int, scale: float
    ) -> tuple[Array, LayerCache]:
        place = batch.slots, slice(None), batch.positions % cache.keys.shape[2]
        new = qkv.astype(self.cache_type)
        cache = LayerCache(
            cache.keys.at[place].set(new[:, 1], mode="drop"), cache.values.at[place].set(new[:, 2], mode="drop")
        )
        mixed = attend_in_place(qkv[:, 0] * scale, cache, batch, window, self._arithmetic, self._worth_a_branch)
        return mixed.reshape(len(qkv), -1), cache

    def map_rows(self, function: Callable[..., Any], num_tokens: Array, *rows: Any) -> Any:
        return jax.vmap(function)(*rows)
