"""Cuts a model's layers into the runs that are compiled as one program."""

from dataclasses import dataclass

import jax

from launcher.model.weights import Layer
from launcher.spec import ModelSpec

# An accelerator takes some 200 microseconds to read this, which is longer than the host takes to queue the next.
_WORTH_A_DISPATCH = 600_000_000


@dataclass(frozen=True)
class Segment:
    span: slice  # of the model's layers
    windows: tuple[int | None, ...]
    layers: list[Layer]
    kind: int  # segments of one kind share a program


def cut_into_segments(spec: ModelSpec, layers: list[Layer], shards: int, is_dynamic: bool) -> list[Segment]:
    """Compiling takes time for each layer, so a large model is a short program that runs many times.

    The CPU kernels' layers stay whole: there the host and the device are the same cores.
    """
    length = spec.layers if is_dynamic else _segment_length(spec, layers, shards)
    kinds: dict[object, int] = {}
    segments = []
    for start in range(0, spec.layers, length):
        span = slice(start, start + length)
        leaves, structure = jax.tree.flatten(layers[span])
        description = spec.windows[span], structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        segments.append(Segment(span, spec.windows[span], layers[span], kinds.setdefault(description, len(kinds))))
    return segments


def _segment_length(spec: ModelSpec, layers: list[Layer], shards: int) -> int:
    """The fewest layers that are worth a dispatch, and that repeat to make the model."""
    layer_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layers)) / (shards * spec.layers)
    for length in range(1, spec.layers):
        repeats = spec.windows[:length] * (spec.layers // length) == spec.windows
        if repeats and length * layer_bytes >= _WORTH_A_DISPATCH:
            return length
    return spec.layers
