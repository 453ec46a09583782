"""mesh-transformer-jax's parameters. They have no names, only an order, and each shard has a copy or a part."""

from collections.abc import Iterator, Sequence
from typing import Literal

from launcher.checkpoints.layouts.base import Layout, Renamed, Stored
from launcher.checkpoints.tensor import Tensor, joined, summed
from launcher.spec import ModelSpec

# How the shards' copies make one tensor: joined along an axis, summed, or shard 0's alone, as only that one learns.
Merge = Literal[0, 1, "sum", "first"]
_LAYER: dict[str, Merge] = {
    "query.weight": 1,
    "value.weight": 1,
    "key.weight": 1,
    "attention_out.weight": 0,
    "mlp_in.bias": 0,
    "mlp_in.weight": 1,
    "mlp_out.bias": "sum",
    "mlp_out.weight": 0,
    "attention_norm.bias": "first",
    "attention_norm.weight": "first",
}
_HEAD: dict[str, Merge] = {"head.bias": 0, "head.weight": 1, "final_norm.bias": "first", "final_norm.weight": "first"}
LEAVES_PER_LAYER = len(_LAYER)
LEAVES_OUTSIDE_LAYERS = 2 + len(_HEAD)  # with the embedding's two, and without learned positions
TABLES = ("positions.weight", "embedding.weight")  # stored with a row for each entry, the canonical transposed


def leaf_order(layers: int, learned_positions: bool) -> dict[str, Merge]:
    """Each parameter's canonical name, in the order of the list. Modules sort as text: 0, 1, 10, 11, 2, ..."""
    order: dict[str, Merge] = {"positions.weight": 1} if learned_positions else {}
    order |= {"embedding.bias": "sum", "embedding.weight": 0}
    for layer in sorted(range(layers), key=str):
        order |= {f"layers.{layer}.{name}": merge for name, merge in _LAYER.items()}
    return order | _HEAD


def merge_shards(shards: Sequence[Sequence[Tensor]], order: dict[str, Merge]) -> dict[str, Tensor]:
    """The canonical tensors, from each shard's list of parameters."""
    tensors = {}
    for place, (name, merge) in enumerate(order.items()):
        tensor = _merged([leaves[place] for leaves in shards], merge)
        tensors[name] = tensor.transposed() if name in TABLES else tensor
    return tensors


def _merged(copies: Sequence[Tensor], merge: Merge) -> Tensor:
    if merge == "first":
        return copies[0]
    if merge == "sum":
        return summed(copies)
    return joined(copies, merge)


def recognises(stored: Stored) -> bool:
    return "embedding.bias" in stored


def to_canonical(stored: Stored, _spec: ModelSpec) -> Iterator[Renamed]:
    """The tensors as they are: the format's reader has named them with `merge_shards`."""
    for name, tensor in stored.items():
        yield Renamed(name, name, tensor)


LAYOUT = Layout(recognises, to_canonical)
