"""The quantisations that launch reads in a state dict, each known by a tensor that lies beside the matrix."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from launcher.checkpoints.layouts.modules import ModuleNames
from launcher.checkpoints.quantized import bitsandbytes, hivemind
from launcher.checkpoints.quantized.parts import Parts
from launcher.checkpoints.tensor import Tensor


class Scheme(NamedTuple):
    marker: str  # the suffix of that tensor, after the module's name
    read_matrix: Callable[[Parts], Tensor]
    replaces_conv1d: bool  # by a Linear, whose matrix is the transpose


SCHEMES = (
    Scheme("code", hivemind.read_matrix, replaces_conv1d=False),
    Scheme("SCB", bitsandbytes.read_int8, replaces_conv1d=True),
    Scheme(bitsandbytes.NF4_STATE, bitsandbytes.read_4bit, replaces_conv1d=True),
    Scheme(bitsandbytes.FP4_STATE, bitsandbytes.read_4bit, replaces_conv1d=True),
)


def dequantized(stored: Mapping[str, Tensor], names: ModuleNames) -> dict[str, Tensor]:
    """A state dict as it was before it was quantised. `names` are those of the model's family."""
    tensors = dict(stored)
    for scheme in SCHEMES:
        ending = f".{scheme.marker}"
        for name in [name for name in tensors if name.endswith(ending)]:
            module = name.removesuffix(ending)
            matrix = scheme.read_matrix(Parts(tensors, module, stored[name]))
            is_transposed = scheme.replaces_conv1d and names.is_conv1d(module)
            tensors[f"{module}.weight"] = matrix.transposed() if is_transposed else matrix
    return tensors
