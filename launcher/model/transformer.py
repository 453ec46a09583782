"""The forward pass, as one device of the mesh runs it.

Each device of the model axis has some of the heads and hidden units, so a branch's output is a partial sum. The
residual joins the first device's, and an all-reduce gives every device the whole.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from launcher.mesh.axes import MODEL
from launcher.model.batch import Batch
from launcher.model.kernels import Kernels
from launcher.model.kv_cache import KVCache, LayerCache
from launcher.model.rope import apply_rope
from launcher.model.weights import Attention, Embedding, Layer, LayerNorm, Linear, Mlp, Weights
from launcher.spec import ModelSpec


@dataclass(frozen=True)
class Transformer:
    spec: ModelSpec
    kernels: Kernels

    def hidden_states(self, weights: Weights, cache: KVCache, batch: Batch) -> tuple[Array, KVCache]:
        """The last layer's output for the batch's `logits_indices`, and the cache with the batch's tokens added."""
        x = self._embed(weights, batch)
        cos_sin = None if weights.rope_cos_sin is None else weights.rope_cos_sin[:, batch.positions]
        block = jax.jit(self._block, static_argnames=("window", "is_last"))  # traced once for each kind of layer
        updated: KVCache = []
        for index, layer in enumerate(weights.layers):
            window = self.spec.windows[index] or self.spec.context
            is_last = index == self.spec.layers - 1
            x, layer_cache = block(x, layer, cache[index], batch, cos_sin, window=window, is_last=is_last)
            updated.append(layer_cache)
        return x, updated

    @jax.named_scope("head")
    def logits(self, norm: LayerNorm | None, head: Embedding, hidden: Array, num_tokens: Array) -> Array:
        """Logits [rows, vocab_size and some padding], whole on every device of the model axis."""
        x = self._normalize(hidden, norm, num_tokens)
        if head.mean is None or head.std is None:
            logits = self.kernels.linear(x, head.linear, num_tokens)
        else:
            common = self.kernels.linear(x, head.mean, num_tokens)
            logits = self.kernels.linear(x * head.std, head.linear, num_tokens, residual=common)
        return jax.lax.all_gather(logits, MODEL, axis=1, tiled=True) if _is_sharded() else logits

    @jax.named_scope("embed")
    def _embed(self, weights: Weights, batch: Batch) -> Array:
        owner, column = jnp.divmod(batch.tokens, weights.embedding.linear.outputs)
        x = self._look_up(weights.embedding, column)
        if _is_sharded():
            is_own = owner == jax.lax.axis_index(MODEL)
            x = _all_reduce(jnp.where(is_own[:, None], x, 0))
        if weights.embedding_bias is not None:
            x += weights.embedding_bias
        if weights.positions is not None:
            x += self._look_up(weights.positions, batch.positions)
        return x

    def _look_up(self, table: Embedding, columns: Array) -> Array:
        x = self.kernels.look_up(table.linear, columns)[:, : self.spec.width]
        if table.mean is None or table.std is None:
            return x
        return x * table.std + self.kernels.look_up(table.mean, jnp.zeros(1, jnp.int32))

    def _block(
        self,
        x: Array,
        layer: Layer,
        cache: LayerCache | None,
        batch: Batch,
        cos_sin: Array | None,
        window: int,
        is_last: bool,
    ) -> tuple[Array, LayerCache | None]:
        # Once the last keys and values are stored, only the rows whose logits are needed go on.
        kept = batch.logits_indices if is_last else slice(None)
        num_kept = batch.num_logits if is_last else batch.num_tokens
        if layer.macaron is not None:
            x = _all_reduce(self._add_mlp(_on_first_shard(x), x, layer.macaron, batch.num_tokens))
        if layer.attention is None or cache is None:
            x = 2 * x[kept]  # gpt-neo's layers without attention add their input to itself
            return _all_reduce(self._add_mlp(_on_first_shard(x), x, layer.mlp, num_kept)), cache

        attention = layer.attention
        normed = self._normalize(x, attention.norm, batch.num_tokens)
        attended, cache = self._attend(normed, attention, cache, batch, cos_sin, window)
        residual = _on_first_shard(x[kept])
        residual = self._add_projection(residual, attended[kept], attention.out_proj, attention.scale, num_kept)
        if self.spec.parallel_block:  # the MLP does not wait for attention, so the devices sum only once
            mlp_input = normed[kept] if self.spec.shared_norm else x[kept]
        else:
            mlp_input = _all_reduce(residual)
            residual = _on_first_shard(mlp_input)
        return _all_reduce(self._add_mlp(residual, mlp_input, layer.mlp, num_kept)), cache

    @jax.named_scope("attention")
    def _attend(
        self, x: Array, attention: Attention, cache: LayerCache, batch: Batch, cos_sin: Array | None, window: int
    ) -> tuple[Array, LayerCache]:
        qkv = self.kernels.linear(x, attention.qkv_proj, batch.num_tokens)
        qkv = qkv.reshape(len(x), 3, -1, self.spec.head_dim)
        if cos_sin is not None:
            qkv = apply_rope(qkv, cos_sin, self.spec)
        return self.kernels.attend(qkv, cache, batch, window, self.spec.attention_scale)

    @jax.named_scope("mlp")
    def _add_mlp(self, residual: Array, x: Array, mlp: Mlp, num_tokens: Array) -> Array:
        x = self._normalize(x, mlp.norm, num_tokens)
        x = self.kernels.linear(x, mlp.up_proj, num_tokens, self.spec.activation)
        return self._add_projection(residual, x, mlp.down_proj, mlp.scale, num_tokens)

    def _add_projection(
        self, residual: Array, x: Array, projection: Linear, scale: Array | None, num_tokens: Array
    ) -> Array:
        if scale is None:
            return self.kernels.linear(x, projection, num_tokens, residual=residual)
        return residual + scale * self.kernels.linear(x, projection, num_tokens)

    def _normalize(self, x: Array, norm: LayerNorm | None, num_tokens: Array) -> Array:
        return x if norm is None else self.kernels.normalize(x, norm, self.spec.norm_epsilon, num_tokens)


def _is_sharded() -> bool:
    return jax.lax.axis_size(MODEL) > 1


def _on_first_shard(x: Array) -> Array:
    """x on the first device of the model axis and zeros on the others, so that an all-reduce counts it once."""
    return jnp.where(jax.lax.axis_index(MODEL) == 0, x, 0) if _is_sharded() else x


def _all_reduce(partial_sum: Array) -> Array:
    total: Array = jax.lax.psum(partial_sum, MODEL) if _is_sharded() else partial_sum
    return total
