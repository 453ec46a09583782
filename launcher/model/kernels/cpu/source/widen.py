"""Widens a slab of 16-bit weights to float32 once, for a step of many rows. Each of its tiles would do so again."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu.layout import step_bytes, step_inputs
from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.numba_internals import for_range, primitive
from launcher.model.kernels.cpu.source.primitives import I64
from launcher.model.kernels.cpu.source.vectors import at
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL
from launcher.storage import Storage


def slab_widener(storage: Storage) -> Any:
    """`f(slab, panel_stride, depth, widened)` writes packed float32 [depth, BLOCK], with no gap between its panels."""
    return primitive(types.int64(*[types.int64] * 4), partial(_emit, storage))


def _emit(storage: Storage, b: ir.IRBuilder, args: Any) -> ir.Value:
    slab, panel_stride, depth, widened = args
    per_step = step_inputs(storage)
    size = step_bytes(storage)
    with for_range(b, b.udiv(depth, I64(per_step))) as step:
        for panel in range(BLOCK // PANEL):  # side by side, since several streams read faster than one
            read = at(b, at(b, v.pointer(b, slab), panel_stride, panel), step.index, size)
            write = at(b, at(b, v.pointer(b, widened), depth, 4 * PANEL * panel), step.index, 4 * PANEL * per_step)
            for place in range(per_step):
                for half in range(2):
                    floats = v.load_floats(b, storage.name, at(b, read, half, size // 2), place)
                    v.store(b, at(b, write, 2 * place + half, 4 * LANES), floats)
    return I64(0)
