"""The one inner loop of every product: a few rows times one block of a packed matrix, summed in registers."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu.layout import Product, panel_bytes, step_bytes, step_inputs
from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.dot_products import add_bfloat16_products, byte_dot
from launcher.model.kernels.cpu.source.numba_internals import declare, for_range, primitive, stack_variable
from launcher.model.kernels.cpu.source.primitives import I8, I32, I64
from launcher.model.kernels.cpu.source.vectors import BYTES, FLOATS, WORDS, at
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL, TILE_ROWS

_CACHE_LINE = 64
# With so few rows, a prefetch only gets in the way of the processor's own. Floats have 2.
_ROWS_BOUND_BY_MEMORY = {"int8": 1, "int4": 0}


def tile_product(product: Product) -> Any:
    """`f(rows, x, x_stride, w, panel_stride, depth, y, y_stride, ahead, ahead_stride)` adds x @ w to y.

    x is [rows, depth], w is packed [depth, BLOCK] and y is float32 [rows, BLOCK]; strides are in bytes. Each output is
    summed in input order, whatever `rows` is. A tile with enough arithmetic also asks the caches for each
    panel's bytes from `ahead` on, moving `ahead_stride` in each step.
    """
    return primitive(types.int64(*[types.int64] * 10), partial(_call_tile, product))


def _call_tile(product: Product, caller: ir.IRBuilder, args: Any) -> ir.Value:
    function = declare(caller, f"tile_{product.name}", I64, *[I64] * len(args))
    if function.is_declaration:
        function.attributes.add("noinline")  # inlined, its loops lose their registers to the caller's values
        b = ir.IRBuilder(function.append_basic_block())
        done = b.append_basic_block()
        switch = b.switch(function.args[0], done)
        for rows in range(1, TILE_ROWS + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(I64(rows), b.block)
            _TILES[product.inputs](b, product, rows, function.args[1:]).emit()
            b.branch(done)
        b.position_at_end(done)
        b.ret(I64(0))
    return caller.call(function, args)


class _Tile:
    """Writes the instructions of a tile of one height, for float32 inputs. Narrow weights are widened in registers."""

    x_type = FLOATS
    sum_type = FLOATS

    def __init__(self, b: ir.IRBuilder, product: Product, rows: int, args: Any) -> None:
        x, x_stride, w, self.panel_stride, self.depth, y, y_stride, ahead, self.ahead_stride = args
        self.b = b
        self.product = product
        self.storage = product.weights
        self.w = v.pointer(b, w)
        self.ahead = v.pointer(b, ahead)
        self.x_rows = [at(b, v.pointer(b, x), x_stride, row) for row in range(rows)]
        self.y_rows = [at(b, v.pointer(b, y), y_stride, row) for row in range(rows)]
        # As many panels as the registers hold sums for. Reading several streams at once also raises the bandwidth.
        self.panels = 2 if LANES == 16 else {1: 4, 2: 2}.get(rows, 1)
        self.sums = [[stack_variable(b, self.sum_type) for _ in range(2 * self.panels)] for _ in range(rows)]
        self.step_bytes = step_bytes(self.storage)
        self.step_words = step_inputs(self.storage) // product.inputs_per_word  # of x

    def emit(self) -> None:
        b = self.b
        with for_range(b, I64(BLOCK // (PANEL * self.panels))) as sweep:
            first = b.mul(sweep.index, I64(self.panels))
            starts = [b.mul(b.add(first, I64(panel)), self.panel_stride) for panel in range(self.panels)]
            self._sweep(starts, [at(b, y, first, 4 * PANEL) for y in self.y_rows])

    def _sweep(self, starts: list[ir.Value], y_rows: list[ir.Value]) -> None:
        """Adds to `y_rows` the products with the panels that lie `starts` bytes into w."""
        b = self.b
        steps = b.udiv(self.depth, I64(step_inputs(self.storage)))
        self._sum(starts, self.w, self.x_rows, I64(0), steps)
        for y, row_sums in zip(y_rows, self.sums, strict=True):
            for output, total in self._outputs(y, row_sums):
                v.store(b, output, b.fadd(v.load(b, output, FLOATS), total))

    def _operand(self, address: ir.Value, word: int) -> ir.Value:
        """The weights of LANES columns that meet the step's given word of x."""
        return v.load_floats(self.b, self.storage.name, address, word)

    def _multiply_add(self, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        return v.multiply_add(self.b, x, weights, total)

    def _sum(
        self, starts: list[ir.Value], w: ir.Value, x_rows: list[ir.Value], first_step: ir.Value, steps: ir.Value
    ) -> None:
        """Leaves in `sums` the products of `steps` steps from `w` and `x_rows` on."""
        b = self.b
        for row_sums in self.sums:
            for total in row_sums:
                b.store(self.sum_type(None), total)
        with for_range(b, steps) as loop:
            panels = [at(b, b.gep(w, [start]), loop.index, self.step_bytes) for start in starts]
            vectors = [at(b, panel, half, self.step_bytes // 2) for panel in panels for half in range(2)]
            self._prefetch(starts, b.add(first_step, loop.index))
            for word in range(self.step_words):
                columns = self._columns(vectors, word)
                for x, row_sums in zip(x_rows, self.sums, strict=True):
                    spread = v.broadcast(b, at(b, at(b, x, loop.index, 4 * self.step_words), word, 4), self.x_type)
                    for total, column in zip(row_sums, columns, strict=True):
                        b.store(self._multiply_add(spread, column, b.load(total)), total)

    def _columns(self, vectors: list[ir.Value], word: int) -> Iterable[ir.Value]:
        """Each sum's weights. A single row reads each as it needs it, since its sums leave too few registers."""
        if word:
            v.forget_loads(self.b)  # the last word's would be kept, for which there is no register
        columns = (self._operand(address, word) for address in vectors)
        return columns if len(self.sums) == 1 else list(columns)

    def _prefetch(self, starts: list[ir.Value], step: ir.Value) -> None:
        if len(self.sums) <= _ROWS_BOUND_BY_MEMORY.get(self.storage.name, 2):
            return
        b = self.b
        prefetch = declare(b, "llvm.prefetch.p0", ir.VoidType(), I8.as_pointer(), I32, I32, I32)
        for start in starts:
            for line in range(0, self.step_bytes, _CACHE_LINE):
                wanted = b.gep(b.gep(self.ahead, [start]), [b.add(b.mul(step, self.ahead_stride), I64(line))])
                b.call(prefetch, [wanted, I32(0), I32(3), I32(1)])

    def _outputs(self, y: ir.Value, row_sums: list[ir.Value]) -> Iterator[tuple[ir.Value, ir.Value]]:
        """The address in y of each of a row's sums, and its value."""
        for vector, total in enumerate(row_sums):
            yield at(self.b, y, vector, 4 * LANES), self.b.load(total)


class _Bfloat16Tile(_Tile):
    x_type = WORDS

    def _operand(self, address: ir.Value, word: int) -> ir.Value:
        return v.load(self.b, address, WORDS)

    def _multiply_add(self, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        return add_bfloat16_products(self.b, x, weights, total)


class _IntegerTile(_Tile):
    """Sums each group as integers, and then scales it."""

    x_type = WORDS
    sum_type = WORDS

    def __init__(self, b: ir.IRBuilder, product: Product, rows: int, args: Any) -> None:
        super().__init__(b, product, rows, args)
        self.dot = byte_dot(self.storage)

    def _sweep(self, starts: list[ir.Value], y_rows: list[ir.Value]) -> None:
        b = self.b
        size = self.storage.group
        steps = size // step_inputs(self.storage)
        with for_range(b, b.udiv(self.depth, I64(size))) as group:
            w = at(b, self.w, group.index, panel_bytes(self.storage, size))
            x_rows = [at(b, x, group.index, 4 * self.product.input_words(size)) for x in self.x_rows]
            self._sum(starts, w, x_rows, b.mul(group.index, I64(steps)), I64(steps))
            ends = [at(b, b.gep(w, [start]), steps, self.step_bytes) for start in starts]
            self._add_scaled(ends, [at(b, x, size, 1) for x in x_rows], y_rows)

    def _add_scaled(self, w_ends: list[ir.Value], x_ends: list[ir.Value], y_rows: list[ir.Value]) -> None:
        """Adds a group's sums to y. The scales follow the group's weights, and its inputs."""
        b = self.b
        for x, y, row_sums in zip(x_ends, y_rows, self.sums, strict=True):
            x_scale = v.broadcast(b, x, FLOATS)
            shortfall = v.broadcast(b, at(b, x, 1, 4), WORDS)
            scales = (scale for end in w_ends for scale in v.load_scales(b, end))
            for (output, total), scale in zip(self._outputs(y, row_sums), scales, strict=True):
                exact = b.sitofp(b.add(self.dot.finish(b, total), shortfall), FLOATS)
                v.store(b, output, v.multiply_add(b, exact, b.fmul(scale, x_scale), v.load(b, output, FLOATS)))

    def _operand(self, address: ir.Value, word: int) -> ir.Value:
        b = self.b
        weights = v.load(b, address, WORDS)
        if self.storage.bits == 4:
            weights = b.and_(b.lshr(weights, v.splat(4 * word)), b.bitcast(v.splat(0x0F, BYTES), WORDS))
        return self.dot.operand(b, weights)

    def _multiply_add(self, x: ir.Value, weights: ir.Value, total: ir.Value) -> ir.Value:
        return self.dot.add(self.b, x, weights, total)


_TILES: dict[str, type[_Tile]] = {"float32": _Tile, "bfloat16": _Bfloat16Tile, "int8": _IntegerTile}
