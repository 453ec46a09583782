"""Finds the tokens that top-k, top-p, min-p and typical-p keep, in that order, which is transformers'.

Top-k and top-p alone need no such list, since `draws` can reject what they drop. Typical-p needs the list's entropy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from launcher.engine.draws import largest_cut
from launcher.engine.scheduled_batch import RowOptions

SHORTLIST = 64  # tokens: so few that each can be compared with every other

# From a flag and two ways to a result, to the first's result if the flag is set, and else the second's.
Branch = Callable[[Array, Callable[[], Array], Callable[[], Array]], Array]


@dataclass(frozen=True)
class Truncation:
    options: RowOptions
    branch: Branch
    bits_at_once: int  # of a search for a cut

    def likely(self, weights: Array, worth: Array, worth_elsewhere: Array | float = 0) -> Array:
        """The weights, whose largest is 1, with 0 for each token that top-k, top-p or min-p drops.

        `worth` is what top-p sums. A shortlist's caller gives the sum for the lighter tokens that it leaves out.
        """
        options = self.options

        def after_top_k() -> Array:
            return self._best(weights, weights, jnp.ones_like(weights), options.top_k)

        def after_top_p() -> Array:
            worth_left = jnp.where(left > 0, worth, 0)
            return self._best(left, left, worth_left, options.top_p * (worth_left.sum() + worth_elsewhere))

        left = self.branch(options.top_k > 0, after_top_k, lambda: weights)
        kept = self.branch(options.top_p < 1, after_top_p, lambda: left)
        return jnp.where(kept >= options.min_p, kept, 0)

    def typical(self, weights: Array) -> Array:
        """The weights, with 0 for each token whose log-probability lies too far from the mean of those."""

        def after_typical_p() -> Array:
            logs = jnp.log(weights)
            total = weights.sum()
            mean = jnp.where(weights > 0, weights * logs, 0).sum() / total
            closeness = jnp.exp(-jnp.abs(logs - mean))
            return self._best(weights, closeness, weights, self.options.typical_p * total)

        return self.branch(self.options.typical_p < 1, after_typical_p, lambda: weights)

    def _best(self, weights: Array, merits: Array, worth: Array, enough: Array) -> Array:
        """The weights of the fewest tokens that have enough worth, taken by their merits in [0, 1]; one at least."""

        def is_enough(cut: Array) -> Array:
            return jnp.where(merits >= cut, worth, 0).sum() >= enough

        if merits.shape == (SHORTLIST,):
            least = jnp.where(jax.vmap(is_enough)(merits), merits, 0).max()
        else:
            least = largest_cut(is_enough, self.bits_at_once)
        return jnp.where(merits >= jnp.minimum(least, merits.max()), weights, 0)
