"""The tokens of one step, as the transformer takes them."""

from dataclasses import dataclass, field

from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.shapes import StepShape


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
