"""Draws one token by weight, with top-k and top-p, from one row's weights [lines, VOCAB_LINE] in [0, 1].

Nothing here sorts: XLA takes longer to sort one row of logits on the CPU than to run a small model.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from launcher.mesh.axes import VOCAB_LINE

_BITS_OF_ONE = 0x3F800000
_FIXED_ROUNDS = 6  # where the filters keep a fifth of the weight, a draw needs more once in a few hundred
_ENTMAX_ALPHA = 1.3  # gpt-neo's


class Filters(NamedTuple):
    """Top-k and then top-p, as in transformers. Both keep ties, and top-p keeps the token that crosses."""

    worth: Array  # what top-p sums for each token
    most_tokens: Array
    most_worth: Array

    def drops_after(self, is_heavier: Array) -> Array:
        """Whether the filters are full once they have kept these tokens."""
        worth = jnp.where(is_heavier, self.worth, 0).sum()
        return (worth >= self.most_worth) | (_count(is_heavier) >= self.most_tokens)


def draw(weights: Array, key: Array) -> Array:
    """The largest of weight / Exp(1), which is a draw by weight: here of a line, and then within it.

    Unlike a search of the running sum, it rarely changes when the logits do so slightly, as on another device or in
    the draft model.
    """
    noise = jax.random.exponential(jax.random.wrap_key_data(key, impl="threefry2x32"), (VOCAB_LINE + len(weights),))
    noise += 2.0**-24  # half its finest step: 0 would let any weight win
    line = jnp.argmax(weights.sum(1) / noise[VOCAB_LINE:])
    return line * VOCAB_LINE + jnp.argmax(weights[line] / noise[:VOCAB_LINE])


def draw_by_rejection(weights: Array, key: Array, filters: Filters) -> Array:
    """A drawn token that the filters would drop rules out all that are no heavier, and the rest are drawn from."""

    def draw_again(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, _, left, key = state
        token = draw(left, key)
        heavier = jnp.where(left > left.ravel()[token], left, 0)
        is_rejected = (_count(heavier > 0) > 0) & filters.drops_after(heavier > 0)
        return is_rejected, token, heavier, key.at[1].add(1)

    first: tuple[Array, ...] = jnp.bool(True), jnp.int32(0), weights, key
    return jax.lax.while_loop(lambda state: state[0], draw_again, first)[1]


def draw_in_fixed_rounds(weights: Array, key: Array, filters: Filters) -> Array:
    """As `draw_by_rejection`, with no loop whose end a GPU must tell the host.

    The last round draws from just the kept tokens. So the distribution is exact, and the token nearly always the same.
    """
    lightest_kept = largest_cut(lambda cut: filters.drops_after(weights >= cut), bits_at_once=5)

    def draw_again(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        token, weight = state
        is_left = jnp.where(index == _FIXED_ROUNDS - 1, weights >= lightest_kept, weights > weight)
        drawn = draw(jnp.where(is_left, weights, 0), key.at[1].add(index.astype(key.dtype)))
        token = jnp.where(weight >= lightest_kept, token, drawn)
        return token, weights.ravel()[token]

    token: Array = jax.lax.fori_loop(0, _FIXED_ROUNDS, draw_again, (jnp.int32(0), jnp.float32(-1)))[0]
    return token


def kth_heaviest(weights: Array, k: Array, bits_at_once: int) -> Array:
    """The k-th largest weight, or 0 if there are fewer."""
    return largest_cut(lambda cut: _count(weights >= cut) >= k, bits_at_once)


def largest_cut(holds: Callable[[Array], Array], bits_at_once: int) -> Array:
    """The largest float32 in [0, 1] that holds, or 0, where all below one that holds do too.

    Such floats order as their 30 bits do, so it is found a few bits at a time.
    """

    def as_float(bits: Array) -> Array:
        return jax.lax.bitcast_convert_type(jnp.minimum(bits, _BITS_OF_ONE), jnp.float32)

    def next_digit(index: Array, cut: Array) -> Array:
        shift = 30 - bits_at_once * (index + 1)
        candidates = cut | jnp.arange(1, 1 << bits_at_once) << shift
        digit: Array = jax.vmap(holds)(as_float(candidates)).sum()
        return cut | digit << shift

    return as_float(jax.lax.fori_loop(0, 30 // bits_at_once, next_digit, jnp.int32(0)))


def entmax_weights(scores: Array) -> Array:
    """Weights in proportion to max(0, (alpha - 1) * score - cut) ** (1 / (alpha - 1)), at the cut where they sum to 1.

    The largest score is 0, which puts the cut in [-1, 0].
    """

    def weights_at(cut: Array) -> Array:
        return jnp.maximum((_ENTMAX_ALPHA - 1) * scores - cut, 0) ** (1 / (_ENTMAX_ALPHA - 1))

    def halve(step: Array, cut: Array) -> Array:
        higher = cut + 0.5 ** (step + 1)
        return jnp.where(weights_at(higher).sum() >= 1, higher, cut)

    weights = weights_at(jax.lax.fori_loop(0, 24, halve, jnp.float32(-1)))
    return weights / weights.max()


def _count(flags: Array) -> Array:
    """XLA's CPU code sums floats faster than flags."""
    return jnp.where(flags, 1.0, 0).sum()
