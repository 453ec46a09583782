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

# By default GPUs multiply float32 as TensorFloat-32, and TPUs as bfloat16.
_FLOAT32 = jax.lax.Precision.HIGHEST


class PlainKernels:
    def padded_outputs(self, outputs: int) -> int:
        return outputs

    def lay_out(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype) -> np.ndarray:
        matrix = np.zeros((inputs, outputs), dtype)
        for (row, column), values in pieces:
            matrix[row : row + values.shape[0], column : column + values.shape[1]] = values
        return matrix

    def cache_shapes(self, length: int, head_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (length, head_dim), (length, head_dim)

    def look_up(self, table: Linear, columns: Array) -> Array:
        return table.weight[:, columns].T.astype(jnp.float32)

    def normalize(self, x: Array, norm: Norm, epsilon: float, live: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + epsilon) * norm.gain + norm.bias

    def linear(
        self, x: Array, layer: Linear, live: Array, activation: Activation | None = None, residual: Array | None = None
    ) -> Array:
        y = jnp.dot(x, layer.weight.astype(jnp.float32), precision=_FLOAT32)
        y = ACTIVATIONS[activation]((y if layer.scale is None else y * layer.scale) + layer.bias)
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


def _attend_slot(queries: Array, positions: Array, keys: Array, values: Array, window: int) -> Array:
    """Queries [rows, heads, head_dim] against one slot's [heads, length, head_dim]."""
    length = keys.shape[1]
    age = (positions[:, None] - jnp.arange(length)) % length
    visible = age < jnp.minimum(positions[:, None] + 1, window)
    scores = jnp.einsum("qhd,hkd->hqk", queries, keys, precision=_FLOAT32)
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("hqk,hkd->qhd", weights, values, precision=_FLOAT32)
