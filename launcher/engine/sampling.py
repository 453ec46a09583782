"""Picks each row's next token, on the device. Nothing here sorts: XLA takes longer to sort one row of logits
on the CPU than to run a small model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.options import Generation

_BITS_OF_ONE = 0x3F800000
_ENTMAX_ALPHA = 1.3  # gpt-neo's


@dataclass(frozen=True)
class Stages:
    """The work that some row of a batch needs. Only that is compiled; it leaves the other rows as they were."""

    penalty: bool
    draw: bool
    top_k: bool
    top_p: bool
    entmax: bool
    logprob: bool

    @classmethod
    def needed_by(cls, generations: Iterable[Generation]) -> "Stages":
        every = list(generations)
        drawing = [generation for generation in every if generation.temperature > 0]
        return cls(
            penalty=any(generation.repetition_penalty != 1 for generation in every),
            draw=bool(drawing),
            top_k=any(generation.top_k for generation in drawing),
            top_p=any(generation.top_p < 1 for generation in drawing),
            entmax=any(generation.entmax for generation in drawing),
            logprob=any(generation.logprobs for generation in every),
        )


@register_dataclass
@dataclass(frozen=True)
class RowSettings:
    """Each has a leading axis of rows. Those that no stage needs are None."""

    penalty: Array | None
    history: Array | None  # [context]: the row's tokens so far, then ids past the vocabulary
    temperature: Array | None
    noise: Array | None  # [2, grid_side]: standard exponential draws
    top_k: Array | None
    top_p: Array | None
    entmax: Array | None  # 1 or 0


def grid_side(real_size: int) -> int:
    """The vocabulary is laid out as a square, so a pick is one choice of row and one of column."""
    return -(-(math.isqrt(real_size - 1) + 1) // 16) * 16


def token_logprob(logits: Array, token: Array) -> Array:
    """Over the model's whole output, padding rows included, as the originals compute it."""
    peak = logits.max()
    return logits[token] - peak - jnp.log(jnp.exp(logits - peak).sum())


def pick_token(logits: Array, row: RowSettings, *, real_size: int, logprob: bool) -> tuple[Array, Array]:
    """A token below `real_size`, and its log-probability (0 unless asked for), which is NaN for broken logits."""
    scores = logits[:real_size]
    if row.penalty is not None:
        seen = scores.at[row.history].get(mode="clip")
        scores = scores.at[row.history].set(jnp.where(seen > 0, seen / row.penalty, seen * row.penalty), mode="drop")
    side = grid_side(real_size)
    grid = jnp.pad(scores, (0, side * side - real_size), constant_values=-jnp.inf).reshape(side, side)
    peaks = grid.max(1)
    best = jnp.argmax(peaks)
    token = best * side + jnp.argmax(grid[best])
    if row.temperature is not None and row.noise is not None:
        tempered = (grid - peaks[best]) / jnp.maximum(row.temperature, 1e-20)
        weights = jnp.exp(tempered)
        if row.entmax is not None:
            weights = jnp.where(row.entmax > 0, _entmax(tempered), weights)
        weights = _filtered(weights, row)
        # The largest of weight / Exp(1) is a draw by weight. Unlike a search of the running sum, it rarely
        # changes when another device rounds the logits differently.
        line = jnp.argmax(weights.sum(1) / row.noise[0])
        token = jnp.where(row.temperature > 0, line * side + jnp.argmax(weights[line] / row.noise[1]), token)
    return token, jnp.where(jnp.isfinite(logits.sum()), token_logprob(logits, token) if logprob else 0.0, jnp.nan)


def _entmax(scores: Array) -> Array:
    """Weights in proportion to max(0, (alpha - 1) * score - cut) ** (1 / (alpha - 1)), with the cut at which
    those sum to 1. The largest score is 0, which puts the cut in [-1, 0]."""

    def weights_at(cut: Array) -> Array:
        return jnp.maximum((_ENTMAX_ALPHA - 1) * scores - cut, 0) ** (1 / (_ENTMAX_ALPHA - 1))

    def halve(step: Array, cut: Array) -> Array:
        higher = cut + 0.5 ** (step + 1)
        return jnp.where(weights_at(higher).sum() >= 1, higher, cut)

    weights = weights_at(jax.lax.fori_loop(0, 24, halve, jnp.float32(-1)))
    return weights / weights.max()


def _filtered(weights: Array, row: RowSettings) -> Array:
    """Top-k and then top-p, as in transformers. Both keep ties, and top-p keeps the token that crosses it."""
    if row.top_k is not None:
        weights = jnp.where(row.top_k > 0, _keep_heaviest(weights, jnp.float32(1), row.top_k), weights)
    if row.top_p is not None:
        weights = jnp.where(row.top_p < 1, _keep_heaviest(weights, weights, row.top_p * weights.sum()), weights)
    return weights


def _keep_heaviest(weights: Array, worth: Array, target: Array) -> Array:
    """Zeroes all but the heaviest weights whose worth adds up to `target`. Weights lie in [0, 1], where floats
    order as their bits do, so the cut is found one bit at a time."""

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(jnp.minimum(bits, _BITS_OF_ONE), jnp.float32)

    def try_bit(index: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - index))
        return jnp.where(jnp.where(weights >= as_float(higher), worth, 0).sum() >= target, higher, cut)

    return jnp.where(weights >= as_float(jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0))), weights, 0)
