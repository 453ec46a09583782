"""Where a step's rows lie in a paged cache, whose keys and values are each [pages, PAGE, heads, head_dim]."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.shapes import PAGE
from launcher.model.batch import Batch
from launcher.model.kv_cache import LayerCache

_NO_PAGE = 1 << 30  # past any pool, so a write there is dropped


@register_dataclass
@dataclass(frozen=True)
class SlotMapping:
    """The place in the cache of each row's own key and value."""

    pages: Array  # [rows, or 2 for one row]
    offsets: Array

    @classmethod
    def of(cls, batch: Batch, block_table: Array) -> "SlotMapping":
        # XLA turns a scatter of one row into a select, which on the CPU copies the whole pool. So it gets a second.
        rows = jnp.arange(max(2, len(batch.positions)))
        index, offsets = jnp.divmod(batch.positions, PAGE)
        pages = block_table[sequence_of_each_row(batch), index]
        return cls(jnp.where(rows < batch.num_tokens, pages, _NO_PAGE + rows), jnp.broadcast_to(offsets, rows.shape))

    def store(self, cache: LayerCache, keys: Array, values: Array) -> LayerCache:
        def stored(pool: Array, new: Array) -> Array:
            new = jnp.broadcast_to(new.astype(pool.dtype), (len(self.pages), *new.shape[1:]))
            return pool.at[self.pages, self.offsets].set(new, mode="drop", unique_indices=True)

        return LayerCache(stored(cache.keys, keys), stored(cache.values, values))


def sequence_of_each_row(batch: Batch) -> Array:
    return owner_of_each(len(batch.positions), batch.query_start_loc[1:])


def owner_of_each(count: int, ends: Array) -> Array:
    """For `count` items in consecutive runs with these ends, the run of each. Those past the end get the last run."""
    return (jnp.arange(count)[:, None] >= ends[:-1]).sum(1)


def first_page_in_view(positions: Array, window: int) -> Array:
    """The index, in its sequence's block table, of the oldest page that each position sees."""
    return jnp.maximum(positions - window + 1, 0) // PAGE


def gather(array: Array, indices: Array) -> Array:
    """Rows of an array. XLA fuses this into its reader only if it need not check the indices."""
    return array.at[indices].get(mode="promise_in_bounds")
