"""Attention for a step of many rows. Each chunk is cut into tiles of queries, which see only their own sequence."""

from dataclasses import dataclass, field

import jax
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
from launcher.model.kernels.xla.products import Arithmetic
from launcher.model.kv_cache import LayerCache


@register_dataclass
@dataclass(frozen=True)
class PrefillMetadata:
    slots: SlotMapping
    rows: Array  # [tiles, tile_rows]: the row of each query. Padding repeats a real one.
    places: Array  # [rows]: the inverse, counting through all tiles
    pages: Array  # [tiles, pages in view]; padding names page 0
    first_positions: Array  # [tiles]: of those pages
    query_positions: Array  # [tiles, tile_rows]
    window: int = field(metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch, block_table: Array, window: int, step: StepShape) -> "PrefillMetadata":
        height = step.tile_rows
        starts, ends = batch.query_start_loc[:-1], batch.query_start_loc[1:]
        tile_counts = (ends - starts + height - 1) // height
        tile_ends = jnp.cumsum(tile_counts)
        first_tiles = tile_ends - tile_counts

        tiles = jnp.minimum(jnp.arange(step.tiles), tile_ends[-1] - 1).clip(0)  # spare ones repeat the last
        owners = owner_of_each(step.tiles, tile_ends)[tiles]
        first_rows = starts[owners] + (tiles - first_tiles[owners]) * height
        rows = jnp.minimum(first_rows[:, None] + jnp.arange(height), ends[owners, None] - 1).clip(0)
        sequences = sequence_of_each_row(batch)
        places = first_tiles[sequences] * height + jnp.arange(step.rows) - starts[sequences]

        query_positions = batch.positions[rows]
        first = first_page_in_view(query_positions[:, 0], window)
        indices = first[:, None] + jnp.arange(min(step.pages, pages_spanned(window + height - 1)))
        pages = jnp.where(indices <= query_positions[:, -1:] // PAGE, block_table[owners[:, None], indices], 0)
        slots = SlotMapping.of(batch, block_table)
        return cls(slots, rows, jnp.minimum(places, rows.size - 1), pages, first * PAGE, query_positions, window)


def prefill_attention(queries: Array, cache: LayerCache, metadata: PrefillMetadata, arithmetic: Arithmetic) -> Array:
    """Float32 [rows, heads, head_dim], for scaled queries of that shape."""
    tiles, pages = metadata.pages.shape
    key_positions = metadata.first_positions[:, None] + jnp.arange(pages * PAGE)
    ages = metadata.query_positions[:, :, None] - key_positions[:, None]
    is_visible = ((ages >= 0) & (ages < metadata.window))[:, None]  # [tiles, 1, tile_rows, keys]
    is_written = key_positions <= metadata.query_positions[:, -1:]

    def in_view(pool: Array) -> Array:
        """[tiles, keys, heads, head_dim]. What the sequence has not written is cleared: it may be another's NaN."""
        copied = gather(pool, metadata.pages).reshape(tiles, pages * PAGE, *pool.shape[2:])
        return jnp.where(is_written[:, :, None, None], copied, 0)

    keys, values = in_view(cache.keys), in_view(cache.values)
    attended = masked_attention(gather(queries, metadata.rows), keys, values, is_visible, arithmetic)
    return gather(attended.reshape(-1, *queries.shape[1:]), metadata.places).astype(jnp.float32)


def masked_attention(queries: Array, keys: Array, values: Array, is_visible: Array, arithmetic: Arithmetic) -> Array:
    """Attention in each tile. Arrays are [tiles, positions, heads, head_dim]; the mask [tiles, 1, queries, keys]."""
    if arithmetic.has_fused_attention(queries.shape[-1]):
        queries = queries.astype(keys.dtype)
        return jax.nn.dot_product_attention(queries, keys, values, mask=is_visible, scale=1.0, implementation="cudnn")
    scores = arithmetic.contract("tqhd,tkhd->thqk", queries, keys)
    weights = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
    return arithmetic.contract("thqk,tkhd->tqhd", weights, values)
