"""Attention for a step of few rows. It reads the pages in view where they lie, and no others.

The pages that each row sees are listed end to end. Each is scored against its own row's query, and a row's partial
softmaxes are then joined. There is no branch or loop on the device.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.shapes import PAGE, StepShape, pages_spanned
from launcher.model.batch import Batch
from launcher.model.kernels.xla.paging import (
    SlotMapping,
    first_page_in_view,
    gather,
    owner_of_each,
    sequence_of_each_row,
)
from launcher.model.kv_cache import LayerCache

_LOWEST_SCORE = -3e38  # finite, so that a padding row gives no NaN


@register_dataclass
@dataclass(frozen=True)
class DecodeMetadata:
    slots: SlotMapping
    pages: Array  # [listed]; padding names page 0
    owners: Array  # [listed]: the row that sees each page
    is_visible: Array  # [listed, PAGE]
    entries: Array  # [rows, most pages of one row]: the places in the list of each row's pages
    is_entry: Array  # the same shape; false for padding

    @classmethod
    def of(cls, batch: Batch, block_table: Array, window: int, step: StepShape) -> "DecodeMetadata":
        most = min(step.pages, block_table.shape[1], pages_spanned(window))
        listed = min(step.pages, step.rows * most)
        first = first_page_in_view(batch.positions, window)
        is_real = jnp.arange(step.rows) < batch.num_tokens
        counts = jnp.where(is_real, batch.positions // PAGE - first + 1, 0)
        ends = jnp.cumsum(counts)
        starts = ends - counts

        owners = owner_of_each(listed, ends)
        is_listed = jnp.arange(listed) < ends[-1]
        indices = first[owners] + jnp.arange(listed) - starts[owners]
        pages = jnp.where(is_listed, block_table[sequence_of_each_row(batch)[owners], indices], 0)
        ages = batch.positions[owners, None] - (indices[:, None] * PAGE + jnp.arange(PAGE))
        is_visible = is_listed[:, None] & (ages >= 0) & (ages < window)

        is_entry = jnp.arange(most) < counts[:, None]
        entries = jnp.where(is_entry, starts[:, None] + jnp.arange(most), 0)
        return cls(SlotMapping.of(batch, block_table), pages, owners, is_visible, entries, is_entry)


def decode_attention(queries: Array, cache: LayerCache, metadata: DecodeMetadata) -> Array:
    """Float32 [rows, heads, head_dim], for scaled queries of that shape."""
    is_visible = metadata.is_visible[:, :, None]
    # Products and sums, not dots: XLA fuses a gather into a reduction, but would copy the pages for a dot.
    products = gather(cache.keys, metadata.pages) * gather(queries, metadata.owners)[:, None]
    scores = jnp.where(is_visible, products.sum(3), -jnp.inf)  # [listed, PAGE, heads]
    peaks = scores.max(1)
    weights = jnp.exp(scores - peaks[:, None])
    # What is out of view is left out, not multiplied by 0: it may be another sequence's NaN.
    weighted = jnp.where(is_visible[..., None], gather(cache.values, metadata.pages) * weights[..., None], 0)

    def by_row(array: Array, padding: float) -> Array:
        """From [listed, heads, ...] to [rows, most pages of one row, heads, ...]."""
        is_entry = jnp.expand_dims(metadata.is_entry, range(2, array.ndim + 1))
        return jnp.where(is_entry, gather(array, metadata.entries), padding)

    row_peaks = by_row(peaks, _LOWEST_SCORE)
    factors = jnp.exp(row_peaks - row_peaks.max(1, keepdims=True))
    totals = (by_row(weights.sum(1), 0) * factors).sum(1)
    sums = (by_row(weighted.sum(1), 0) * factors[..., None]).sum(1)
    return sums / jnp.maximum(totals, 1)[..., None]  # a real row's total is 1 or more, and padding's is 0
