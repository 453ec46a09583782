"""The tokens of one step, as the transformer takes them."""

from dataclasses import dataclass

from jax import Array
from jax.tree_util import register_dataclass


@register_dataclass
@dataclass(frozen=True)
class Batch:
    """One step's tokens, end to end: consecutive tokens of each sequence, and then padding.

    Slot 1 decoding its 8th token while slot 0 starts on a prompt of 3, in a batch of 6 rows and 3 slots:
        slots      1 0 0 0 3 3        query_start_loc  0 1 4 4
        positions  7 0 1 2 0 0        num_seqs         2
    """

    tokens: Array  # [rows]
    positions: Array  # [rows]
    slots: Array  # [rows]; padding names a slot past the last
    query_start_loc: Array  # [slots + 1]: each sequence's first row, and then the count of real rows
    num_seqs: Array  # [1]
    logits_indices: Array  # [rows]; first come the rows whose logits are needed
    num_logits: Array  # [1]

    @property
    def num_tokens(self) -> Array:
        return self.query_start_loc[-1:]
