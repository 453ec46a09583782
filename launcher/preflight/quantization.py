"""Tells what a quantised file costs in memory, since `auto` keeps its dequantised values exactly."""

import math
from collections import Counter
from collections.abc import Iterable

from launcher.checkpoints.tensor import Tensor
from launcher.errors import LaunchError, Option
from launcher.mesh.memory import Footprint
from launcher.util.sizes import format_bytes


def quantized_bits(tensors: Iterable[Tensor]) -> int | None:
    """The width of most of the quantised values, or None if no tensor is stored quantised."""
    values = Counter[int]()
    for tensor in tensors:
        if tensor.quantized_bits:
            values[tensor.quantized_bits] += math.prod(tensor.shape)
    return max(values, key=lambda bits: values[bits], default=None)


def advise_precision(bits: int, footprint: Footprint) -> LaunchError:
    """The advice for weights that are stored quantised. It is a message that names options, and is not raised."""
    precision = "int4" if bits <= 4 else "int8"
    exact = format_bytes(footprint.at_precision("auto").weights(1))
    small = format_bytes(footprint.at_precision(precision).weights(1))
    return LaunchError(
        f"the weights are stored quantised, in {bits} bits. ",
        Option("precision", "auto"),
        f" dequantises them, which takes {exact} of memory; ",
        Option("precision", precision),
        f" rounds them again, and takes {small}.",
    )
