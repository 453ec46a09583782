"""The forward pass, as one device of the mesh runs it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.mesh.axes import MODEL
from launcher.model.batch import Batch
from launcher.model.kernels import Kernels
from launcher.model.kv_cache import KVCache, LayerCache
from launcher.model.weights import Branch, Embedding, Layer, LayerNorm, Weights
from launcher.spec import ModelSpec


@dataclass(frozen=True)
class Transformer:
    spec: ModelSpec
    kernels: Kernels

    def hidden_states(self, weights: Weights, cache: KVCache, batch: Batch) -> tuple[Array, KVCache]:
        """The last layer's output [rows, width] for the wanted rows, and the cache with the batch's tokens added."""
        x = self._embed(weights, batch)
        turns = None if weights.turns is None else weights.turns[:, batch.positions, None, None]
        block = jax.jit(self._block, static_argnames=("window", "is_last"))  # traced once for each kind of layer
        updated: KVCache = []
        for layer, layer_cache, window in zip(weights.layers, cache, self.spec.windows, strict=True):
            is_last = len(updated) + 1 == len(cache)
            x, filled = block(x, layer, layer_cache, batch, turns, window=window or self.spec.context, is_last=is_last)
            updated.append(filled)
        return x, updated

    @jax.named_scope("head")
    def logits(self, norm: LayerNorm | None, head: Embedding, hidden: Array, num_tokens: Array) -> Array:
        """[rows, vocab_size and some padding], whole on every device of the model axis."""
        x = self._normalize(hidden, norm, num_tokens)
        if head.centre is None or head.spread is None:
            logits = self.kernels.linear(x, head.linear, num_tokens)
        else:
            common = self.kernels.linear(x, head.centre, num_tokens)
            logits = self.kernels.linear(x * head.spread, head.linear, num_tokens, residual=common)
        return jax.lax.all_gather(logits, MODEL, axis=1, tiled=True) if _is_split() else logits

    @jax.named_scope("embed")
    def _embed(self, weights: Weights, batch: Batch) -> Array:
        owner, column = jnp.divmod(batch.tokens, weights.embedding.linear.outputs)
        x = self._look_up(weights.embedding, column)
        if _is_split():
            x = jax.lax.psum(jnp.where(owner[:, None] == jax.lax.axis_index(MODEL), x, 0), MODEL)
        if weights.shift is not None:
            x += weights.shift
        return x if weights.positions is None else x + self._look_up(weights.positions, batch.positions)

    def _look_up(self, table: Embedding, columns: Array) -> Array:
        x = self.kernels.look_up(table.linear, columns)[:, : self.spec.width]
        if table.centre is None or table.spread is None:
            return x
        return x * table.spread + self.kernels.look_up(table.centre, jnp.zeros(1, jnp.int32))

    def _block(
        self,
        x: Array,
        layer: Layer,
        cache: LayerCache | None,
        batch: Batch,
        turns: Array | None,
        window: int,
        is_last: bool,
    ) -> tuple[Array, LayerCache | None]:
        spec, num_tokens = self.spec, batch.num_tokens
        # Once the last keys and values are stored, only the wanted rows matter.
        kept, live_after = (batch.wanted, batch.num_logits) if is_last else (slice(None), num_tokens)
        if layer.macaron is not None:
            x = _sum_shares(self._add_mlp(_as_share(x), x, layer.macaron, num_tokens))
        if layer.attention is None or cache is None:
            x = 2 * x[kept]  # gpt-neo's layers without attention add their input to itself
        else:
            with jax.named_scope("attention"):
                normed = self._normalize(x, layer.attention.norm, num_tokens)
                qkv = self.kernels.linear(normed, layer.attention.inward, num_tokens).reshape(
                    len(x), 3, -1, spec.head_dim
                )
                if turns is not None:
                    qkv = qkv.at[:, :2, :, : spec.rotary_dims].set(
                        _rotate(qkv[:, :2, :, : spec.rotary_dims], turns, spec.rotary_pairing)
                    )
                mixed, cache = self.kernels.attend(qkv, cache, batch, window, spec.attention_scale)
                share = self._add_output(_as_share(x[kept]), mixed[kept], layer.attention, live_after)
            if spec.parallel_block:  # both branches read one norm, so the devices sum only once
                return _sum_shares(self._add_mlp(share, normed[kept], layer.mlp, live_after)), cache
            x = _sum_shares(share)
        return _sum_shares(self._add_mlp(_as_share(x), x, layer.mlp, live_after)), cache

    @jax.named_scope("mlp")
    def _add_mlp(self, share: Array, x: Array, mlp: Branch, num_tokens: Array) -> Array:
        inner = self.kernels.linear(
            self._normalize(x, mlp.norm, num_tokens), mlp.inward, num_tokens, self.spec.activation
        )
        return self._add_output(share, inner, mlp, num_tokens)

    def _add_output(self, share: Array, inner: Array, branch: Branch, num_tokens: Array) -> Array:
        if branch.gain is None:
            return self.kernels.linear(inner, branch.outward, num_tokens, residual=share)
        return share + branch.gain * self.kernels.linear(inner, branch.outward, num_tokens)

    def _normalize(self, x: Array, norm: LayerNorm | None, num_tokens: Array) -> Array:
        return x if norm is None else self.kernels.normalize(x, norm, self.spec.norm_epsilon, num_tokens)


def rope_cos_sin_table(spec: ModelSpec) -> np.ndarray:
    """Cosines and sines [2, context, rotary_dims / 2], of angles rounded to float32 as the original's are."""
    frequencies = 1 / np.float32(10000) ** (np.arange(0, spec.rotary_dims, 2, dtype=np.float32) / spec.rotary_dims)
    angles = np.outer(np.arange(spec.context, dtype=np.float32), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)])


def _rotate(x: Array, turns: Array, pairing: str) -> Array:
    """Turns adjacent pairs of features, as GPT-J does."""
    if pairing == "halves":
        (cos, sin), (a, b) = turns, jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
    (cos, sin), even, odd = turns, x[..., 0::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def _is_split() -> bool:
    return jax.lax.axis_size(MODEL) > 1


def _as_share(x: Array) -> Array:
    """A term that `_sum_shares` counts once."""
    return jnp.where(jax.lax.axis_index(MODEL) == 0, x, 0) if _is_split() else x


def _sum_shares(share: Array) -> Array:
    total: Array = jax.lax.psum(share, MODEL) if _is_split() else share
    return total
