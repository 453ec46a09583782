"""Copies a strided matrix into the packed layout while loading. An item is one panel."""

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import Kernel, ints, shorts
from launcher.model.kernels.cpu.target import LANES, PANEL
from launcher.storage import Storage

_ROWS_AT_ONCE = 32  # a piece that stays in cache, whichever way the source lies


def pack_kernel(storage: Storage) -> Kernel:
    read_job = job_reader(signatures.pack(storage))
    item_bytes = storage.bits // 8
    values = shorts if item_bytes == 2 else ints
    is_paired = storage.name == "bfloat16"  # columns j and j + LANES share a word

    @native()
    def copy_rows(read: int, write: int, rows: int, row_stride: int, column_stride: int, low: int, high: int) -> None:
        """Copies columns `low` to `high` of some rows of one panel."""
        for row in range(rows):
            source = read + row * row_stride
            packed = values(write + row * PANEL * item_bytes)
            if high - low < PANEL:
                for column in range(low, high):
                    place = 2 * (column % LANES) + column // LANES if is_paired else column
                    packed[place] = values(source + column * column_stride)[0]
            elif is_paired:  # whole panels have loops of a fixed length, which unroll
                for column in range(LANES):
                    packed[2 * column] = values(source + column * column_stride)[0]
                    packed[2 * column + 1] = values(source + (column + LANES) * column_stride)[0]
            else:
                for column in range(PANEL):
                    packed[column] = values(source + column * column_stride)[0]

    def pack(job: int, first: int, last: int, _thread: int) -> int:
        args = read_job(job)
        panels = last - first
        strips = (args.rows + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE
        for piece in range(panels * strips):
            # The pieces go in the source's own order.
            if args.row_stride > args.column_stride:
                strip, item = piece // panels, piece % panels
            else:
                item, strip = piece // strips, piece % strips
            row = strip * _ROWS_AT_ONCE
            panel = args.first_column // PANEL + first + item
            column = panel * PANEL - args.first_column  # of the source, where the panel starts
            read = args.source + column * args.column_stride + row * args.row_stride
            write = args.packed + (panel * args.inputs + args.first_row + row) * PANEL * item_bytes
            rows = min(_ROWS_AT_ONCE, args.rows - row)
            low = max(0, -column)
            high = min(PANEL, args.columns - column)
            copy_rows(read, write, rows, args.row_stride, args.column_stride, low, high)
        return 0

    return pack
