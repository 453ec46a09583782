"""Finds the tokens that top-k, top-p, min-p and typical-p keep, in that order, which is transformers'.

Top-k and top-p alone need no such list, since `draws` can reject what they drop. Typical-p needs the list's entropy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from launcher.engine.draws import Filters, largest_cut
from launcher.engine.scheduled_batch import RowOptions

SHORTLIST = 64  # tokens: so few that each can be compared with every other

# From a flag and two ways to a result, to the first's result if the flag is set, and else the second's.
Branch = Callable[[Array, Callable[[], Array], Callable[[], Array]], Array]


@dataclass(frozen=True)
class Truncation:
    options: RowOptions
    branch: Branch
    bits_at_once: int  # of a search for a cut

    def kept_weights(self, weights: Array, worth: Array) -> Array:
        """The weights, whose largest is 1, with 0 for each dropped token. `worth` is what top-p sums."""
        options = self.options
        top_k = self.branch(options.top_k > 0, lambda: self._top_k(weights), lambda: weights)
        top_p = self.branch(options.top_p < 1, lambda: self._top_p(top_k, worth), lambda: top_k)
        min_p = jnp.where(top_p >= options.min_p, top_p, 0)
        return self.branch(options.typical_p < 1, lambda: self._typical(min_p), lambda: min_p)

    def _top_k(self, weights: Array) -> Array:
        return self._best(weights, weights, Filters(weights, self.options.top_k, jnp.float32(jnp.inf)))

    def _top_p(self, weights: Array, worth: Array) -> Array:
        return self._best(weights, weights, _up_to_share(jnp.where(weights > 0, worth, 0), self.options.top_p))

    def _typical(self, weights: Array) -> Array:
        """A token is the more typical, the closer its log-probability lies to the mean of those."""
        logs = jnp.log(weights)
        mean = jnp.where(weights > 0, weights * logs, 0).sum() / weights.sum()
        closeness = jnp.exp(-jnp.abs(logs - mean))
        return self._best(weights, closeness, _up_to_share(weights, self.options.typical_p))

    def _best(self, weights: Array, merits: Array, filters: Filters) -> Array:
        """The weights of the tokens that fill the filters, taken by their merits in [0, 1]. The best always stays."""
        if merits.shape == (SHORTLIST,):
            fills = jax.vmap(lambda cut: filters.drops_after(merits >= cut))(merits)
            least = jnp.where(fills, merits, 0).max()
        else:
            least = largest_cut(lambda cut: filters.drops_after(merits >= cut), self.bits_at_once)
        return jnp.where(merits >= jnp.minimum(least, merits.max()), weights, 0)


def _up_to_share(worth: Array, share: Array) -> Filters:
    return Filters(worth, jnp.float32(jnp.inf), share * worth.sum())
