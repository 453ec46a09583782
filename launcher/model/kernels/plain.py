"""Each operation in plain JAX: what accelerators run, and the reference for the CPU kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.model.arrays import Batch, LayerCache, Linear, Norm
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.spec import Activation
from launcher.storage import Storage

# By default GPUs multiply float32 as TensorFloat-32, and TPUs as bfloat16.
_FLOAT32 = jax.lax.Precision.HIGHEST
# How many terms of each type hold a float32 (to 24 and to 22 bits), and that type's exponent and mantissa bits.
_PARTS = {"bfloat16": (3, 8, 7), "float16": (2, 5, 10)}


class PlainKernels:
    spare_rows, identity = 1, "plain"

    def padded_outputs(self, outputs: int) -> int:
        return outputs

    def lay_out(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        matrix = np.zeros((inputs, outputs), dtype)
        for (row, column), values in pieces:
            matrix[row : row + values.shape[0], column : column + values.shape[1]] = values
        return matrix

    def some_columns(self, layer: Linear, count: int) -> np.ndarray:
        return np.asarray(layer.weight[:, :: -(-layer.outputs // count)])

    def quantise(self, layer: Linear, storage: Storage, centre: np.ndarray, factor: np.ndarray) -> Any:
        """Integers [groups, group, outputs] and scales [groups, 1, outputs]."""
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

    def cache_shapes(self, length: int, head_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (length, head_dim), (length, head_dim)

    def look_up(self, table: Linear, columns: Array) -> Array:
        return _widened(jax.tree.map(lambda part: part[..., columns], table.weight), table.storage).T

    def normalize(self, x: Array, norm: Norm, epsilon: float, live: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + epsilon) * norm.gain + norm.bias

    def linear(
        self, x: Array, layer: Linear, live: Array, activation: Activation | None = None, residual: Array | None = None
    ) -> Array:
        if layer.storage.name == "bfloat16":
            y = _product_in_parts(x, layer.weight)
        elif layer.storage.name == "float16":  # whose range is narrow, so each row is scaled into it
            scale = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(jnp.abs(x).max(1, keepdims=True))[1] - 15, -100))
            y = _product_in_parts(x / scale, layer.weight) * scale
        else:
            y = jnp.dot(x, _widened(layer.weight, layer.storage)[: x.shape[1]], precision=_FLOAT32)
        y = ACTIVATIONS[activation](y + layer.bias)
        return y if residual is None else y + residual

    def attend(
        self, qkv: Array, cache: LayerCache, batch: Batch, window: int, scale: float
    ) -> tuple[Array, LayerCache]:
        slots, _, length, _ = cache.keys.shape
        queries, place = qkv[:, 0] * scale, (batch.slots, slice(None), batch.positions % length)
        keys = cache.keys.at[place].set(qkv[:, 1], mode="drop")
        values = cache.values.at[place].set(qkv[:, 2], mode="drop")

        # Every slot's last query at once, against the cache where it lies. That is all a decoding step has.
        last_row = jnp.zeros(slots, jnp.int32).at[batch.slots].max(jnp.arange(len(qkv)), mode="drop")
        latest = jax.vmap(_attend_slot, (0, 0, 0, 0, None))(
            queries[last_row, None], batch.positions[last_row, None], keys, values, window
        )
        mixed = latest.at[batch.slots, 0].get(mode="clip")

        def attend_run(run: Array, mixed: Array) -> Array:
            start = batch.run_starts[run]
            slot = batch.slots[start]

            def every_query() -> Array:
                result = _attend_slot(queries, batch.positions, keys[slot], values[slot], window)
                return jnp.where((batch.slots == slot)[:, None, None], result, mixed)

            updated: Array = jax.lax.cond(batch.run_starts[run + 1] - start > 1, every_query, lambda: mixed)
            return updated

        if len(qkv) > slots:
            mixed = jax.lax.fori_loop(0, batch.runs[0], attend_run, mixed)
        return mixed.reshape(len(qkv), -1), LayerCache(keys, values)

    def map_rows(self, function: Callable[..., Any], live: Array, *rows: Any) -> Any:
        return jax.vmap(function)(*rows)


def _product_in_parts(x: Array, weight: Array) -> Array:
    """Float32 accuracy from one 16-bit product: x is split into terms of the weights' type, which go in as more rows.
    Widening the weights instead would write and read them again."""
    (count, exponent_bits, mantissa_bits), parts = _PARTS[weight.dtype.name], []
    for _ in range(count):
        parts.append(jax.lax.reduce_precision(x, exponent_bits, mantissa_bits))  # XLA may drop a cast there and back
        x = x - parts[-1]
    products = jnp.dot(jnp.concatenate(parts).astype(weight.dtype), weight, preferred_element_type=jnp.float32)
    return products.reshape(count, len(x), -1).sum(0)


def _widened(weight: Any, storage: Storage) -> Array:
    if not storage.group:
        return jnp.asarray(weight, jnp.float32)
    whole, scales = weight
    if storage.bits == 4:
        whole = jnp.concatenate([whole << 4 >> 4, whole >> 4], 1)
    return jnp.reshape(whole.astype(jnp.float32) * scales.astype(jnp.float32), (-1, whole.shape[-1]))


def _attend_slot(queries: Array, positions: Array, keys: Array, values: Array, window: int) -> Array:
    """Queries [rows, heads, head_dim] against one slot's [heads, length, head_dim]."""
    length = keys.shape[1]
    age = (positions[:, None] - jnp.arange(length)) % length
    visible = age < jnp.minimum(positions[:, None] + 1, window)
    scores = jnp.einsum("qhd,hkd->hqk", queries, keys, precision=_FLOAT32)
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("hqk,hkd->qhd", weights, values, precision=_FLOAT32)
