"""Copies a strided matrix into the packed layout while loading. An item is one panel."""

from collections.abc import Callable
from typing import Any

from launcher.model.kernels.cpu.source.primitives import ints, longs, native, shorts
from launcher.model.kernels.cpu.target import LANES, PANEL

_INPUTS_AT_ONCE = 32  # a piece that stays in cache, whichever way the source lies


def _copier(values: Any) -> Callable[..., None]:
    @native()
    def copy(
        read: int, write: int, count: int, input_stride: int, column_stride: int, low: int, high: int, paired: int
    ) -> None:
        for index in range(count):
            row, source = values(write), read + index * input_stride
            if high - low < PANEL:
                for column in range(low, high):
                    place = 2 * (column % LANES) + column // LANES if paired else column
                    row[index * PANEL + place] = values(source + column * column_stride)[0]
            elif paired:  # whole panels have loops of a fixed length, which unroll
                for column in range(LANES):
                    row[index * PANEL + 2 * column] = values(source + column * column_stride)[0]
                    row[index * PANEL + 2 * column + 1] = values(source + (column + LANES) * column_stride)[0]
            else:
                for column in range(PANEL):
                    row[index * PANEL + column] = values(source + column * column_stride)[0]

    return copy


_copy_shorts, _copy_ints = map(_copier, (shorts, ints))


def pack(job: int, first: int, last: int, _thread: int) -> int:
    """Called from Python, so its job is plain numbers: the source's columns land from `offset` on."""
    words = longs(job)
    source, input_stride, column_stride, inputs, columns = words[0], words[1], words[2], words[3], words[4]
    packed, packed_inputs, offset, item_bytes, paired = words[5], words[6], words[7], words[8], words[9]
    panels, runs = last - first, (inputs + _INPUTS_AT_ONCE - 1) // _INPUTS_AT_ONCE
    for piece in range(panels * runs):
        # In the source's own order, which matters most when it is still on the disk.
        run, panel = (
            (piece // panels, piece % panels) if input_stride > column_stride else (piece % runs, piece // runs)
        )
        start, panel = run * _INPUTS_AT_ONCE, offset // PANEL + first + panel
        low, high = max(0, offset - panel * PANEL), min(PANEL, offset + columns - panel * PANEL)
        read = source + (panel * PANEL - offset) * column_stride + start * input_stride
        write, count = (
            packed + (panel * packed_inputs + start) * PANEL * item_bytes,
            min(_INPUTS_AT_ONCE, inputs - start),
        )
        if item_bytes == 2:
            _copy_shorts(read, write, count, input_stride, column_stride, low, high, paired)
        else:
            _copy_ints(read, write, count, input_stride, column_stride, low, high, paired)
    return 0
