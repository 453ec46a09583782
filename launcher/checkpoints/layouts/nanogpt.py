"""GPT-2's names as nanoGPT, build-nanogpt and llm.c have them: with Linear modules in place of Conv1D."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from launcher.checkpoints.layouts import gpt2
from launcher.checkpoints.layouts.base import Layout, Renamed, Stored
from launcher.checkpoints.tensor import sliceable
from launcher.spec import ModelSpec

NAMES = replace(gpt2.NAMES, conv1d=False)


def recognises(stored: Stored) -> bool:
    """c_attn is never square, so its shape tells how all four matrices lie, the square attn.c_proj included."""
    shapes = [tensor.shape for name, tensor in stored.items() if name.endswith(".attn.c_attn.weight")]
    return bool(shapes) and all(len(shape) == 2 and shape[0] == 3 * shape[1] for shape in shapes)


def to_canonical(stored: Stored, spec: ModelSpec) -> Iterator[Renamed]:
    """nanoGPT's bias=False drops every bias, and zeros compute the same. A file that lacks only some is refused."""
    tensors = list(NAMES.to_canonical(stored, spec))
    yield from tensors
    if any(renamed.name.endswith(".bias") for renamed in tensors):
        return
    expected = spec.tensors()
    for name, stored_name, weight in tensors:
        bias_name = name.removesuffix(".weight") + ".bias"
        if bias_name in expected:
            zeros = np.broadcast_to(np.zeros((), weight.dtype), expected[bias_name].shape)
            yield Renamed(bias_name, stored_name, sliceable(weight.file, zeros.shape, zeros.dtype, zeros.__getitem__))


LAYOUT = Layout(recognises, to_canonical)
