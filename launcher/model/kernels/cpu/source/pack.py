"""Copies a strided matrix into the packed layout while loading. An item is one panel."""

from launcher.model.kernels.cpu.source.primitives import ints, longs, octets, shorts
from launcher.model.kernels.cpu.target import LANES, PANEL


def pack(job: int, first: int, last: int, _thread: int) -> int:
    """Called from Python, so its job is plain numbers: the source's columns land from `offset` on."""
    words = longs(job)
    source, input_stride, column_stride, inputs, columns = words[0], words[1], words[2], words[3], words[4]
    packed, packed_inputs, offset, item_bytes, paired = words[5], words[6], words[7], words[8], words[9]
    for panel in range(offset // PANEL + first, offset // PANEL + last):
        low, high = max(0, offset - panel * PANEL), min(PANEL, offset + columns - panel * PANEL)
        for start in range(0, inputs, 64):  # a piece that stays in cache, whichever way the source lies
            count = min(64, inputs - start)
            for column in range(low, high):
                place = 2 * (column % LANES) + column // LANES if paired else column
                read = source + (panel * PANEL + column - offset) * column_stride + start * input_stride
                write = packed + ((panel * packed_inputs + start) * PANEL + place) * item_bytes
                if item_bytes == 1:
                    for index in range(count):
                        octets(write)[index * PANEL] = octets(read + index * input_stride)[0]
                elif item_bytes == 2:
                    for index in range(count):
                        shorts(write)[index * PANEL] = shorts(read + index * input_stride)[0]
                else:
                    for index in range(count):
                        ints(write)[index * PANEL] = ints(read + index * input_stride)[0]
    return 0
