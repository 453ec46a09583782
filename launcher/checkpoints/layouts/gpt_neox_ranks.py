"""gpt-neox's own names. Each model-parallel rank has a part or a copy of every tensor."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.checkpoints.layouts import gpt_neox
from launcher.checkpoints.layouts.base import Layout, Renamed, Stored
from launcher.checkpoints.tensor import Tensor, joined, summed
from launcher.spec import ModelSpec

FIRST_BLOCK = 2  # its index among gpt-neox's layers
_STORED_NAME = re.compile(r"sequential\.(\d+)\.(.+) of rank \d+", re.DOTALL)
_NAMES = replace(
    gpt_neox.NAMES,
    layer={**gpt_neox.NAMES.layer, "mlp.linear1": "mlp_in", "mlp.linear2": "mlp_out"},  # since September 2024
    top={
        "word_embeddings": "embedding",
        "position_embeddings": "positions",
        "norm": "final_norm",
        "final_linear": "head",
    },
)
_CUT_BY_INPUTS = ("attention_out", "mlp_out")


def stored_name(index: int, name: str, rank: int) -> str:
    """What the format's reader calls one rank's tensor."""
    return f"sequential.{index}.{name} of rank {rank}"


def recognises(stored: Stored) -> bool:
    return any(map(_STORED_NAME.fullmatch, stored))


def to_canonical(stored: Stored, spec: ModelSpec) -> Iterator[Renamed]:
    for (index, name), parts in _by_layer_and_name(stored).items():
        module, _, leaf = name.rpartition(".")
        is_top = module in _NAMES.top
        role = _NAMES.top[module] if is_top else _NAMES.layer.get(module)
        if role == "mlp_norm" and spec.shared_norm:
            continue  # under gpt_j_tied it is saved, but unused
        whole = _whole(parts, role, leaf, spec) if role else parts[0]
        own_name = name if is_top else f"{_NAMES.blocks}.{index - FIRST_BLOCK}.{name}"
        for renamed in _NAMES.to_canonical({own_name: whole}, spec):
            yield renamed._replace(stored_name=f"sequential.{index}.{name}")


def _by_layer_and_name(stored: Stored) -> dict[tuple[int, str], list[Tensor]]:
    """Each tensor's parts, in the order of the ranks."""
    parts = defaultdict(list)
    for name, tensor in stored.items():
        match = _STORED_NAME.fullmatch(name)
        index, own_name = (int(match[1]), match[2]) if match else (0, name)
        parts[index, own_name].append(tensor)
    return parts


def _whole(parts: Sequence[Tensor], role: str, leaf: str, spec: ModelSpec) -> Tensor:
    """One tensor from its ranks' parts. Matrices are [outputs, inputs]."""
    first = parts[0]
    if len(parts) == 1 or not first.shape or role == "positions":
        return first
    if role.endswith("_norm"):
        return summed(parts, divisor=len(parts))  # they are copies, but NeoX-20B's have drifted apart
    if role in _CUT_BY_INPUTS and leaf == "bias":
        # In a parallel block each rank adds its own before the ranks' results are summed, and otherwise after.
        return summed(parts) if spec.parallel_block else first
    is_row_head = role == "head" and first.shape[-1] * len(parts) == spec.width  # output_layer_parallelism: row
    if role in _CUT_BY_INPUTS or is_row_head:
        return joined(parts, len(first.shape) - 1)
    return joined(parts, 0)


LAYOUT = Layout(recognises, to_canonical)
