"""Picks or scores each row's next token, on the device. Nothing here sorts: XLA takes longer to sort one row of
logits on the CPU than to run a small model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.engine.sequence import Sequence
from launcher.mesh.axes import VOCAB_LINE
from launcher.sampling_params import MOST_ALTERNATIVES

_BITS_OF_ONE = 0x3F800000
_ENTMAX_ALPHA = 1.3  # gpt-neo's


class SamplerStages(NamedTuple):
    """The work that some row of a batch needs. Only that is compiled; it leaves the other rows as they were."""

    penalty: bool
    draw: bool
    filters: bool
    top_p_first: bool
    entmax: bool
    logprob: bool
    alternatives: bool

    @classmethod
    def needed_by(cls, sequences: Iterable[Sequence]) -> "SamplerStages":
        def needs(sequence: Sequence) -> tuple[bool, ...]:
            params = sequence.params
            draw = params.temperature > 0 and params.max_new_tokens != 0
            filters = draw and (params.top_k > 0 or params.top_p < 1)
            penalty, entmax = params.repetition_penalty != 1, draw and params.entmax
            return (
                penalty,
                draw,
                filters,
                filters and params.top_p_first,
                entmax,
                params.logprobs,
                sequence.alternatives > 1,
            )

        return cls(*map(any, zip(*map(needs, sequences), strict=True)))


@register_dataclass
@dataclass(frozen=True)
class SamplingMetadata:
    """Each has a leading axis of rows. Those that no stage needs are None."""

    known: Array  # the token to score, or -1 to pick one
    penalty: Array | None = None
    history: Array | None = None  # [context]: the row's tokens so far, then ids past the vocabulary
    temperature: Array | None = None
    key: Array | None = None  # uint32 [2]: it alone decides the row's random numbers
    top_k: Array | None = None
    top_p: Array | None = None
    top_p_first: Array | None = None  # 1 or 0
    entmax: Array | None = None  # 1 or 0

    def after(self, tokens: Array, positions: Array) -> "SamplingMetadata":
        """For the next step, once each row has its token at its position."""
        rows = jnp.arange(len(tokens))
        history = None if self.history is None else self.history.at[rows, positions].set(tokens, mode="drop")
        return replace(self, history=history, key=None if self.key is None else self.key.at[:, 0].add(1))


class SamplerOutput(NamedTuple):
    token: Array
    logprob: Array  # 0 unless asked for, and NaN for broken logits
    likeliest: Array | None  # the ids of the likeliest tokens in order: one, or MOST_ALTERNATIVES
    their_logprobs: Array | None


def sample_token(
    logits: Array, row: SamplingMetadata, *, stages: SamplerStages, vocab_size: int, real_size: int
) -> SamplerOutput:
    """Ids from `real_size` on are never picked. Up to `vocab_size` they count in the softmax, as in the originals."""
    ids = jnp.arange(len(logits))
    real = jnp.where(ids < real_size, logits, -jnp.inf)
    token = jnp.where(row.known < 0, _pick(real, row, real_size), row.known)
    broken = jnp.where(jnp.isfinite(logits.sum()), 0, jnp.nan)
    if not stages.logprob:
        return SamplerOutput(token, broken, None, None)
    peak = logits[:vocab_size].max()
    log_total = jnp.log(jnp.exp(logits[:vocab_size] - peak).sum())
    if stages.alternatives:
        likeliest = jax.lax.top_k(real, min(MOST_ALTERNATIVES, real_size))[1]
    else:
        likeliest = _largest(real.reshape(-1, VOCAB_LINE))[0][None]
    logprobs = logits[jnp.append(likeliest, token)] - peak - log_total
    return SamplerOutput(token, logprobs[-1] + broken, likeliest, logprobs[:-1])


def _largest(grid: Array) -> tuple[Array, Array]:
    """Its id and its value. XLA finds a maximum far faster than its place."""
    peaks = grid.max(1)
    line = jnp.argmax(peaks)
    return line * VOCAB_LINE + jnp.argmax(grid[line]), peaks[line]


def _pick(scores: Array, row: SamplingMetadata, real_size: int) -> Array:
    if row.penalty is not None:
        seen = scores.at[row.history].get(mode="clip")
        scores = scores.at[row.history].set(jnp.where(seen > 0, seen / row.penalty, seen * row.penalty), mode="drop")
    grid = scores.reshape(-1, VOCAB_LINE)[: -(-real_size // VOCAB_LINE)]  # the same on every mesh
    greedy, peak = _largest(grid)
    if row.temperature is None or row.key is None:
        return greedy
    tempered = (grid - peak) / jnp.maximum(row.temperature, 1e-20)
    weights = jnp.exp(tempered)
    if row.entmax is not None:
        weights = jnp.where(row.entmax > 0, _entmax(tempered), weights)
    if row.top_k is None or row.top_p is None:
        drawn = _draw(weights, row.key)
    else:
        worth = weights if row.top_p_first is None else jnp.where(row.top_p_first > 0, jnp.exp(grid - peak), weights)
        drawn = _filtered_draw(weights, worth, row.key, row.top_k, row.top_p)
    return jnp.where(row.temperature > 0, drawn, greedy)


def _draw(weights: Array, key: Array) -> Array:
    """The largest of weight / Exp(1) is a draw by weight: here of a line, and then within it. Unlike a search of
    the running sum, it rarely changes when the logits do so slightly, as on another device or in a guess."""
    noise = jax.random.exponential(jax.random.wrap_key_data(key, impl="threefry2x32"), (VOCAB_LINE + len(weights),))
    noise += 2.0**-24  # half its finest step: 0 would let any weight win
    line = jnp.argmax(weights.sum(1) / noise[VOCAB_LINE:])
    return line * VOCAB_LINE + jnp.argmax(weights[line] / noise[:VOCAB_LINE])


def _filtered_draw(weights: Array, worth: Array, key: Array, top_k: Array, top_p: Array) -> Array:
    """Top-k and then top-p, as in transformers. Both keep ties. Top-p sums `worth`, and keeps the token that crosses.

    A drawn token that the filters would drop rules out all that are no heavier, and we draw again from the rest.
    """
    most = jnp.where(top_k > 0, top_k, jnp.inf)
    total = jnp.where(weights >= _kth_heaviest(weights, most, (top_k > 0) & (top_p < 1)), worth, 0).sum()
    allowed = jnp.where(top_p < 1, top_p * total, jnp.inf)

    def draw_again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, left, key = state
        token = _draw(left, key)
        heavier = jnp.where(left > left.ravel()[token], left, 0)
        mass, count = jnp.where(heavier > 0, worth, 0).sum(), jnp.where(heavier > 0, 1.0, 0).sum()
        return (count > 0) & ((mass >= allowed) | (count >= most)), token, heavier, key.at[1].add(1)

    first: tuple[Array, ...] = jnp.bool(True), jnp.int32(0), weights, key
    return jax.lax.while_loop(lambda state: state[0], draw_again, first)[1]


def _kth_heaviest(weights: Array, count: Array, is_needed: Array) -> Array:
    """Or 0. Weights lie in [0, 1], where floats order as their bits do, so it is found one bit at a time."""

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(jnp.minimum(bits, _BITS_OF_ONE), jnp.float32)

    def try_bit(index: Array, cut: Array) -> Array:
        higher = cut | (1 << (29 - index))
        return jnp.where(jnp.where(weights >= as_float(higher), 1.0, 0).sum() >= count, higher, cut)

    return as_float(jax.lax.fori_loop(0, 30 * is_needed, try_bit, jnp.int32(0)))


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
