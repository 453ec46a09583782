"""Causal attention over a cache [slots, heads, length, head_dim], which is read where it lies."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import Array

from launcher.model.batch import Batch
from launcher.model.kernels.xla.products import Arithmetic
from launcher.model.kv_cache import LayerCache


def cache_worth_a_branch(width: int) -> int:
    """The bytes of one layer's cache from which only its filled part is read. The branch that chooses the part makes
    a GPU wait for the host, and doubles the time to compile. So the cache must be large, and outweigh the layer."""
    return max(300_000_000, 64 * width**2)


def attend_in_place(
    queries: Array, cache: LayerCache, batch: Batch, window: int, arithmetic: Arithmetic, worth_a_branch: float
) -> Array:
    """Attention for queries [rows, heads, head_dim] whose keys and values are in the cache."""
    slots, _, length, _ = cache.keys.shape
    attend_slot = partial(_attend_slot, window=window, arithmetic=arithmetic)
    # Decoding sequences come first, and have one row each.
    decoding = jnp.cumprod(jnp.diff(batch.query_start_loc) == 1).sum()

    def attend_decoding(count: int, reach: int) -> Array:
        """The first `count` rows, within the first `reach` positions."""
        keys, values, owners = cache.keys[:, :, :reach], cache.values[:, :, :reach], batch.slots[:count]
        if count < slots:  # each row's slot is gathered
            rows, places = jnp.arange(count), jnp.arange(len(queries))
            keys, values = keys.at[owners].get(mode="clip"), values.at[owners].get(mode="clip")
        else:  # the queries move to their slots, and the cache stays
            owners = jnp.where(jnp.arange(slots) < decoding, owners, slots)
            rows, places = jnp.zeros(slots, jnp.int32).at[owners].set(jnp.arange(slots), mode="drop"), batch.slots
        mixed = jax.vmap(attend_slot)(queries[rows, None], batch.positions[rows, None], keys, values)
        return mixed.at[places, 0].get(mode="clip")

    if 2 * cache.keys.nbytes < worth_a_branch:
        mixed = attend_decoding(slots, length)
    else:
        counts, reaches = _shares(slots, 16, 4, 1), _shares(length, 4, 1)
        latest = jnp.where(jnp.arange(len(queries)) < decoding, batch.positions, 0).max()
        branch = len(reaches) * _first_to_hold(counts, decoding) + _first_to_hold(reaches, latest + 1)
        mixed = jax.lax.switch(branch, [partial(attend_decoding, *sizes) for sizes in product(counts, reaches)])

    def attend_prompt(sequence: Array, mixed: Array) -> Array:
        slot = batch.slots[batch.query_start_loc[sequence]]
        result = attend_slot(queries, batch.positions, cache.keys[slot], cache.values[slot])
        return jnp.where((batch.slots == slot)[:, None, None], result, mixed)

    if len(queries) > slots:
        mixed = jax.lax.fori_loop(decoding, batch.num_seqs[0], attend_prompt, mixed)
    return mixed


def _shares(size: int, *divisors: int) -> list[int]:
    return sorted({-(-size // divisor) for divisor in divisors})


def _first_to_hold(sizes: list[int], needed: Array) -> Array:
    """The index of the first size that is at least `needed`, or else of the last."""
    return (jnp.array(sizes[:-1], jnp.int32) < needed).sum()


def _attend_slot(
    queries: Array, positions: Array, keys: Array, values: Array, window: int, arithmetic: Arithmetic
) -> Array:
    """Queries [rows, heads, head_dim] against one slot's [heads, length, head_dim]."""
    length = keys.shape[1]
    age = (positions[:, None] - jnp.arange(length)) % length
    visible = age < jnp.minimum(positions[:, None] + 1, window)
    scores = arithmetic.contract("qhd,hkd->hqk", queries, keys)
    return arithmetic.contract("hqk,hkd->qhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), values)
