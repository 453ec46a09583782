"""Fused matrices whose outputs take turns: a run of queries, one of keys and one of values, then the next three."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.checkpoints.layouts.modules import split_thirds
from launcher.checkpoints.tensor import Box, Piece, Tensor, joined
from launcher.spec import ModelSpec


def split_turns(fused: Tensor, spec: ModelSpec, turns: int) -> list[Tensor]:
    """The three tensors that take turns, in their stored order. Nothing is read or copied."""
    if fused.shape[-1] != 3 * spec.width:
        return split_thirds(fused, spec)  # whose shapes the caller refuses
    run = spec.width // turns
    return [_every_third_run(fused, first * run, run) for first in range(3)]


def join_turns(parts: Sequence[Tensor], spec: ModelSpec, turns: int) -> Tensor:
    """The inverse of `split_turns`."""
    axis = len(parts[0].shape) - 1
    run = spec.width // turns
    runs = [part.sliced(axis, start, start + run) for start in range(0, spec.width, run) for part in parts]
    return joined(runs, axis)


def _every_third_run(fused: Tensor, first: int, run: int) -> Tensor:
    axis = len(fused.shape) - 1
    size = fused.shape[axis]

    def fetch(box: Box) -> Iterable[Piece]:
        # The runs are made only here: a large model has tens of thousands, and a plan needs none.
        runs = [fused.sliced(axis, start, start + run) for start in range(first, size, 3 * run)]
        return joined(runs, axis).fetch(box)

    return replace(fused, shape=(*fused.shape[:axis], size // 3), fetch=fetch)
