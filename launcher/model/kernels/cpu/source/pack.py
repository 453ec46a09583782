"""Copies a strided matrix into the packed layout while loading. An item is one panel."""

from typing import Any

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.layout import step_inputs
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import Kernel, ints, shorts
from launcher.model.kernels.cpu.target import PANEL
from launcher.storage import Storage

_ROWS_AT_ONCE = 32  # a piece that stays in cache, whichever way the source lies


def pack_kernel(storage: Storage) -> Kernel:
    read_job = job_reader(signatures.pack(storage))
    item_bytes = storage.bits // 8
    values = shorts if item_bytes == 2 else ints
    per_step = step_inputs(storage)

    @native()
    def copy_rows(args: Any, read: int, panel: int, first_row: int, rows: int, low: int, high: int) -> None:
        """Copies columns `low` to `high` of some rows into the panel at an address."""
        for row in range(rows):
            source = read + row * args.row_stride
            step, place = divmod(first_row + row, per_step)
            packed = values(panel + (step * PANEL * per_step + place) * item_bytes)
            if high - low < PANEL:
                for column in range(low, high):
                    packed[per_step * column] = values(source + column * args.column_stride)[0]
            else:  # whole panels have a loop of fixed length, which unrolls
                for column in range(PANEL):
                    packed[per_step * column] = values(source + column * args.column_stride)[0]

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
            write = args.packed + panel * args.runs * per_step * PANEL * item_bytes
            rows = min(_ROWS_AT_ONCE, args.rows - row)
            low = max(0, -column)
            high = min(PANEL, args.columns - column)
            copy_rows(args, read, write, args.first_row + row, rows, low, high)
        return 0

    return pack
