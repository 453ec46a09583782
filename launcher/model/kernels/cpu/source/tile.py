"""The one inner loop of every product: a few rows times one block of a packed matrix, summed in registers."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.numba_internals import declare, for_range, primitive, stack_variable
from launcher.model.kernels.cpu.source.primitives import I8, I32, I64
from launcher.model.kernels.cpu.source.vectors import FLOATS, WORDS, at
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL, TILE_ROWS, panel_bytes
from launcher.storage import Storage

_CACHE_LINE = 64


def tile_product(storage: Storage) -> Any:
    """`f(rows, x, x_stride, w, panel_stride, depth, y, y_stride, ahead, ahead_stride)` adds x @ w to y.

    x is [rows, depth], float32 or, for integer weights, int16. w is packed [depth, BLOCK] and y is float32
    [rows, BLOCK]; strides are in bytes. Each output is summed in input order, whatever `rows` is. A tile of over
    two rows also asks the caches for each panel's bytes from `ahead` on, moving `ahead_stride` in each step.
    """
    return primitive(types.int64(*[types.int64] * 10), partial(_call_tile, storage))


def inputs_per_step(storage: Storage) -> int:
    return 32 // storage.bits if storage.group else 1


def _call_tile(storage: Storage, caller: ir.IRBuilder, args: Any) -> ir.Value:
    function = declare(caller, f"tile_{storage.name}", I64, *[I64] * len(args))
    if function.is_declaration:
        function.attributes.add("noinline")  # inlined, its loops lose their registers to the caller's values
        b = ir.IRBuilder(function.append_basic_block())
        done = b.append_basic_block()
        switch = b.switch(function.args[0], done)
        for rows in range(1, TILE_ROWS + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(I64(rows), b.block)
            _Tile(b, storage, rows, function.args[1:]).emit()
            b.branch(done)
        b.position_at_end(done)
        b.ret(I64(0))
    return caller.call(function, args)


class _Tile:
    """Writes the instructions of a tile of one height."""

    def __init__(self, b: ir.IRBuilder, storage: Storage, rows: int, args: Any) -> None:
        x, x_stride, w, self.panel_stride, self.depth, y, y_stride, ahead, self.ahead_stride = args
        self.b = b
        self.storage = storage
        self.w = v.pointer(b, w)
        self.ahead = v.pointer(b, ahead)
        self.x_rows = [at(b, v.pointer(b, x), x_stride, row) for row in range(rows)]
        self.y_rows = [at(b, v.pointer(b, y), y_stride, row) for row in range(rows)]
        # As many panels as the registers hold sums for. Reading several streams at once also raises the bandwidth.
        self.panels = 2 if LANES == 16 else {1: 4, 2: 2}.get(rows, 1)
        self.kind = WORDS if storage.group else FLOATS
        self.sums = [[stack_variable(b, self.kind) for _ in range(2 * self.panels)] for _ in range(rows)]
        self.step_bytes = PANEL * inputs_per_step(storage) * storage.bits // 8

    def emit(self) -> None:
        b, storage = self.b, self.storage
        with for_range(b, I64(BLOCK // (PANEL * self.panels))) as sweep:
            first = b.mul(sweep.index, I64(self.panels))
            starts = [b.mul(b.add(first, I64(panel)), self.panel_stride) for panel in range(self.panels)]
            if not storage.group:
                self._sum(starts, I64(0), I64(0), self.depth)
                for output, total, _ in self._outputs(first):
                    v.store(b, output, b.fadd(v.load(b, output, FLOATS), total))
                return
            steps = storage.group // inputs_per_step(storage)
            with for_range(b, b.udiv(self.depth, I64(storage.group))) as group:
                offset = b.mul(group.index, I64(panel_bytes(storage, storage.group)))
                self._sum(starts, offset, b.mul(group.index, I64(steps)), I64(steps))
                ends = (at(b, b.gep(self.w, [b.add(start, offset)]), steps, self.step_bytes) for start in starts)
                scales = [scale for end in ends for scale in v.load_panel(b, "bfloat16", end)]
                for output, total, vector in self._outputs(first):
                    added = v.multiply_add(b, b.sitofp(total, FLOATS), scales[vector], v.load(b, output, FLOATS))
                    v.store(b, output, added)

    def _sum(self, starts: list[ir.Value], offset: ir.Value, first_step: ir.Value, steps: ir.Value) -> None:
        """Leaves in `sums` the products of `steps` steps, whose weights lie `offset` bytes into each panel."""
        b = self.b
        multiply_add = v.add_pair_products if self.storage.group else v.multiply_add
        for row_sums in self.sums:
            for total in row_sums:
                b.store(self.kind(None), total)
        with for_range(b, steps) as loop:
            step = b.add(first_step, loop.index)
            weights = [at(b, b.gep(self.w, [b.add(start, offset)]), loop.index, self.step_bytes) for start in starts]
            self._prefetch(starts, step)
            for word, columns in self._columns(weights, step):
                for x, row_sums in zip(self.x_rows, self.sums, strict=True):
                    spread = v.broadcast(b, at(b, x, word, 4), self.kind)
                    for total, column in zip(row_sums, columns, strict=True):
                        b.store(multiply_add(b, spread, column, b.load(total)), total)

    def _columns(self, weights: list[ir.Value], step: ir.Value) -> Iterator[tuple[ir.Value, Iterable[ir.Value]]]:
        """Each word of x that a step reads, with the vectors that it multiplies."""
        b, storage = self.b, self.storage
        if not storage.group:
            yield step, [vector for address in weights for vector in v.load_panel(b, storage.name, address)]
            return
        pairs = inputs_per_step(storage) // 2
        for pair in range(pairs):
            words = (v.load(b, at(b, address, half, 4 * LANES), WORDS) for address in weights for half in range(2))
            columns: Iterable[ir.Value] = (v.integer_pair(b, each, storage.bits, pair) for each in words)
            if len(self.x_rows) > 1:  # a single row reads each as it needs it, since its sums leave too few registers
                columns = list(columns)
            yield b.add(b.mul(step, I64(pairs)), I64(pair)), columns

    def _prefetch(self, starts: list[ir.Value], step: ir.Value) -> None:
        if len(self.sums) <= 2:  # bound by memory, where it only gets in the way of the processor's own
            return
        b = self.b
        prefetch = declare(b, "llvm.prefetch.p0", ir.VoidType(), I8.as_pointer(), I32, I32, I32)
        for start in starts:
            for line in range(0, self.step_bytes, _CACHE_LINE):
                wanted = b.gep(b.gep(self.ahead, [start]), [b.add(b.mul(step, self.ahead_stride), I64(line))])
                b.call(prefetch, [wanted, I32(0), I32(3), I32(1)])

    def _outputs(self, first_panel: ir.Value) -> Iterator[tuple[ir.Value, ir.Value, int]]:
        """Each sum's address in y, its value, and its place in the row."""
        b = self.b
        for y, row_sums in zip(self.y_rows, self.sums, strict=True):
            for vector, total in enumerate(row_sums):
                yield at(b, at(b, y, first_panel, 4 * PANEL), vector, 4 * LANES), b.load(total), vector
