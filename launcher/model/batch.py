"""The tokens of one step, as the transformer takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.shapes import StepShape, WorkShape


@register_dataclass
@dataclass(frozen=True)
class Batch:
    """One step's tokens, end to end: consecutive tokens of each sequence, and then padding.

    One sequence decoding its 8th token while another starts on a prompt of 3, in 6 rows with room for 3 sequences:
        positions        7 0 1 2 0 0
        query_start_loc  0 1 4 4
        num_seqs         2
    """

    tokens: Array  # [rows]
    positions: Array  # [rows]
    query_start_loc: Array  # [max_seqs + 1]: each sequence's first row, and then the count of real rows
    num_seqs: Array  # [1]
    logits_indices: Array  # [rows]; first come the rows whose logits are needed
    num_logits: Array  # [1]
    block_tables: Array  # [max_seqs, kinds of layer, pages_per_seq]: the page of each PAGE positions in view
    shape: StepShape | None = field(default=None, metadata={"static": True})  # None for dynamic kernels

    @property
    def num_tokens(self) -> Array:
        return self.query_start_loc[-1:]


class BatchPart(NamedTuple):
    """One sequence's consecutive tokens in a step."""

    replica: int
    start: int  # the position of the first
    tokens: list[int]
    block_tables: list[list[int]]  # for each kind of layer
    num_logits: int  # how many of the last tokens need logits


def padded_batch(
    parts: Sequence[BatchPart], shape: WorkShape, replicas: int, rows: int, step: StepShape | None
) -> Batch:
    """The batch on the host. Each array holds every replica's own in turn."""
    kinds = len(parts[0].block_tables)
    tokens, positions, logits_indices = np.zeros((3, replicas, rows), np.int32)
    query_start_loc = np.zeros((replicas, shape.max_seqs + 1), np.int32)
    block_tables = np.zeros((replicas, shape.max_seqs, kinds, shape.pages_per_seq), np.int32)
    num_tokens, num_seqs, num_logits = ([0] * replicas for _ in range(3))
    for part in parts:
        replica = part.replica
        row = num_tokens[replica]
        end = row + len(part.tokens)
        tokens[replica, row:end] = part.tokens
        positions[replica, row:end] = range(part.start, part.start + len(part.tokens))
        for kind, pages in enumerate(part.block_tables):
            block_tables[replica, num_seqs[replica], kind, : len(pages)] = pages
        first_logit = num_logits[replica]
        logits_indices[replica, first_logit : first_logit + part.num_logits] = range(end - part.num_logits, end)
        num_tokens[replica] = end
        num_seqs[replica] += 1
        num_logits[replica] += part.num_logits
        query_start_loc[replica, num_seqs[replica] :] = end
    arrays: dict[str, Any] = {
        "tokens": tokens.ravel(),
        "positions": positions.ravel(),
        "query_start_loc": query_start_loc.ravel(),
        "num_seqs": np.array(num_seqs, np.int32),
        "logits_indices": logits_indices.ravel(),
        "num_logits": np.array(num_logits, np.int32),
        "block_tables": block_tables.reshape(replicas * shape.max_seqs, kinds, shape.pages_per_seq),
    }
    return Batch(**arrays, shape=step)
