"""The forward pass, as one device of the mesh runs it.

Each device of the model axis has some of the heads and hidden units, so a branch's output is a partial sum. The
residual joins the first device's, and an all-reduce gives every device the whole.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.axes import MODEL, shard_size
from launcher.mesh.shapes import cache_windows
from launcher.model.batch import Batch
from launcher.model.kernels import ACTIVATIONS, Kernels
from launcher.model.kv_cache import KVCache, LayerCache
from launcher.model.rope import apply_rope
from launcher.model.weights import Embedding, Layer, LayerNorm, Linear, Mlp, Weights
from launcher.spec import ModelSpec


@register_dataclass
@dataclass(frozen=True)
class StepContext:
    """What every layer needs to know of a step. The last three are the `Batch`'s."""

    attention: tuple[Any, ...]  # the kernels' metadata, for each of `cache_windows`
    cos_sin: Array | None  # [2, rows, rotary_dims / 2]
    num_tokens: Array
    logits_indices: Array
    num_logits: Array


@dataclass(frozen=True)
class Transformer:
    spec: ModelSpec
    kernels: Kernels

    def embed(self, weights: Weights, batch: Batch) -> tuple[Array, StepContext]:
        """The first layer's input [rows, width], and what every layer needs to know of the step."""
        attention = tuple(
            self.kernels.attention_metadata(batch, batch.block_tables[:, kind], window or self.spec.context)
            for kind, window in enumerate(cache_windows(self.spec))
        )
        cos_sin = None if weights.rope_cos_sin is None else weights.rope_cos_sin[:, batch.positions]
        context = StepContext(attention, cos_sin, batch.num_tokens, batch.logits_indices, batch.num_logits)
        return self._embed(weights, batch), context

    def run_layers(
        self, windows: tuple[int | None, ...], layers: list[Layer], cache: KVCache, x: Array, context: StepContext
    ) -> tuple[KVCache, Array]:
        """Consecutive layers: their caches with the step's tokens added, and their output.

        With dynamic kernels these are all the layers, and the output's first rows are those of `logits_indices`.
        """
        block = jax.jit(self.block, static_argnames=("window", "drops_rows"))  # traced once for each kind of layer
        updated: KVCache = []
        for index, layer in enumerate(layers):
            drops_rows = self.kernels.is_dynamic and index == len(layers) - 1
            x, layer_cache = block(x, layer, cache[index], context, window=windows[index], drops_rows=drops_rows)
            updated.append(layer_cache)
        return updated, x

    def block(
        self,
        x: Array,
        layer: Layer,
        cache: LayerCache | None,
        context: StepContext,
        window: int | None,
        drops_rows: bool,
    ) -> tuple[Array, LayerCache | None]:
        """One layer's output, and its cache."""
        # Once the last keys and values are stored, only the rows whose logits are needed must go on.
        kept = context.logits_indices if drops_rows else slice(None)
        num_kept = context.num_logits if drops_rows else context.num_tokens
        if layer.macaron is not None:
            x = _all_reduce(self._add_mlp(_on_first_shard(x), x, layer.macaron, context.num_tokens))
        if layer.attention is None or cache is None:
            x = 2 * x[kept]  # gpt-neo's layers without attention add their input to itself
            return _all_reduce(self._add_mlp(_on_first_shard(x), x, layer.mlp, num_kept)), cache

        attention, mlp = layer.attention, layer.mlp
        normed = self.normalize(x, attention.norm, context.num_tokens)
        projected = self.kernels.linear(normed, attention.qkv_proj, context.num_tokens)
        qkv_width = 3 * shard_size(self.spec, "heads", jax.lax.axis_size(MODEL))
        attended, cache = self._attend(projected[:, :qkv_width], cache, context, window)
        residual = _on_first_shard(x[kept])
        residual = self._add_projection(residual, attended[kept], attention.out_proj, attention.scale, num_kept)

        # In a parallel block the MLP does not wait for attention, so the devices sum only once.
        if mlp.up_proj is None:
            inner = ACTIVATIONS[self.spec.activation](projected[kept, qkv_width:])
            residual = self._add_projection(residual, inner, mlp.down_proj, mlp.scale, num_kept)
        elif self.spec.parallel_block:
            mlp_input = normed if self.spec.shared_norm else x
            residual = self._add_mlp(residual, mlp_input[kept], mlp, num_kept)
        else:
            x = _all_reduce(residual)
            residual = self._add_mlp(_on_first_shard(x), x, mlp, num_kept)
        return _all_reduce(residual), cache

    def rows_for_logits(self, x: Array, logits_indices: Array, count: int) -> Array:
        """Of the last layer's output, the first `count` rows whose logits are needed."""
        return x[:count] if self.kernels.is_dynamic else x[logits_indices[:count]]

    @jax.named_scope("head")
    def logits(self, norm: LayerNorm | None, head: Embedding, hidden: Array, num_tokens: Array) -> Array:
        """Logits [rows, vocab_size and some padding], whole on every device of the model axis."""
        x = self.normalize(hidden, norm, num_tokens)
        common = None if head.mean is None else self.kernels.linear(x, head.mean, num_tokens)
        logits = self.kernels.linear(x, head.linear, num_tokens, residual=common)
        return jax.lax.all_gather(logits, MODEL, axis=1, tiled=True) if _is_sharded() else logits

    def normalize(self, x: Array, norm: LayerNorm | None, num_tokens: Array) -> Array:
        return x if norm is None else self.kernels.normalize(x, norm, self.spec.norm_epsilon, num_tokens)

    @jax.named_scope("embed")
    def _embed(self, weights: Weights, batch: Batch) -> Array:
        owner, column = jnp.divmod(batch.tokens, weights.embedding.linear.outputs)
        x = self._look_up(weights.embedding, column)
        if _is_sharded():
            is_own = owner == jax.lax.axis_index(MODEL)
            x = _all_reduce(jnp.where(is_own[:, None], x, 0))
        if weights.embedding_bias is not None:
            x += weights.embedding_bias
        if weights.soft_prompt is not None:
            is_virtual = batch.positions < self.spec.virtual_tokens
            virtual = jnp.take(weights.soft_prompt, batch.positions, axis=1, mode="clip").T
            x = jnp.where(is_virtual[:, None], virtual, x)
        if weights.positions is not None:
            x += self._look_up(weights.positions, batch.positions)
        return x

    def _look_up(self, table: Embedding, columns: Array) -> Array:
        x = self.kernels.look_up(table.linear, columns)
        if table.mean is None or table.linear.input_scale is None:
            return x
        return x * table.linear.input_scale + self.kernels.look_up(table.mean, jnp.zeros(1, jnp.int32))

    @jax.named_scope("attention")
    def _attend(
        self, qkv: Array, cache: LayerCache, context: StepContext, window: int | None
    ) -> tuple[Array, LayerCache]:
        qkv = qkv.reshape(len(qkv), 3, -1, self.spec.head_dim)
        if context.cos_sin is not None:
            qkv = apply_rope(qkv, context.cos_sin, self.spec)
        metadata = context.attention[cache_windows(self.spec).index(window)]
        return self.kernels.attend(qkv, cache, metadata, self.spec.attention_scale)

    @jax.named_scope("mlp")
    def _add_mlp(self, residual: Array, x: Array, mlp: Mlp, num_tokens: Array) -> Array:
        assert mlp.up_proj is not None
        x = self.normalize(x, mlp.norm, num_tokens)
        x = self.kernels.linear(x, mlp.up_proj, num_tokens, self.spec.activation)
        return self._add_projection(residual, x, mlp.down_proj, mlp.scale, num_tokens)

    def _add_projection(
        self, residual: Array, x: Array, projection: Linear, scale: Array | None, num_tokens: Array
    ) -> Array:
        if scale is None:
            return self.kernels.linear(x, projection, num_tokens, residual=residual)
        return residual + scale * self.kernels.linear(x, projection, num_tokens)


def _is_sharded() -> bool:
    return jax.lax.axis_size(MODEL) > 1


def _on_first_shard(x: Array) -> Array:
    """x on the first device of the model axis and zeros on the others, so that an all-reduce counts it once."""
    return jnp.where(jax.lax.axis_index(MODEL) == 0, x, 0) if _is_sharded() else x


def _all_reduce(partial_sum: Array) -> Array:
    total: Array = jax.lax.psum(partial_sum, MODEL) if _is_sharded() else partial_sum
    return total
