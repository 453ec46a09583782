"""The one inner loop of every product: a few rows times one block of a packed matrix, summed in registers."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from launcher.model.kernels.cpu.source.primitives import I8, I16, I32, I64, declare, primitive
from launcher.model.kernels.cpu.target import BLOCK, CONVERTS_FLOAT16, LANES, PANEL, TILE_ROWS

FLOAT = ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
_CACHE_LINE = 64


def tile_product(dtype: str) -> Any:
    """`f(rows, x, x_stride, w, panel_stride, depth, y, y_stride, ahead, ahead_stride)` adds x @ w to y.

    x is float32 [rows, depth], w is packed `dtype` [depth, BLOCK] and y is float32 [rows, BLOCK]; strides are
    in bytes. Each output is summed in input order, whatever `rows` is. A tile of over two rows also asks the
    caches for depth * ahead_stride bytes of each panel from `ahead` on.
    """
    return primitive(types.int64(*[types.int64] * 10), partial(_call_tile, dtype))


def _call_tile(dtype: str, caller: ir.IRBuilder, args: Any) -> ir.Value:
    function = declare(caller, f"tile_{dtype}", I64, *[I64] * len(args))
    if function.is_declaration:
        function.attributes.add("noinline")  # inlined, its loops lose their registers to the caller's values
        b = ir.IRBuilder(function.append_basic_block())
        done = b.append_basic_block()
        switch = b.switch(function.args[0], done)
        for rows in range(1, TILE_ROWS + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(I64(rows), b.block)
            _emit_tile(b, dtype, rows, function.args[1:])
            b.branch(done)
        b.position_at_end(done)
        b.ret(I64(0))
    return caller.call(function, args)


def _panels_at_once(rows: int) -> int:
    """As many as the registers hold sums for. Reading several streams at once also raises the bandwidth."""
    return 2 if LANES == 16 else {1: 4, 2: 2}.get(rows, 1)


def _emit_tile(b: ir.IRBuilder, dtype: str, rows: int, args: Any) -> None:
    x, x_stride, w, panel_stride, depth, y, y_stride, ahead, ahead_stride = args
    x, w, y, ahead = (b.inttoptr(address, I8.as_pointer()) for address in (x, w, y, ahead))
    panels, input_bytes = _panels_at_once(rows), PANEL * ITEM_BYTES[dtype]
    multiply_add = declare(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, FLOATS, FLOATS, FLOATS)
    prefetch = declare(b, "llvm.prefetch.p0", ir.VoidType(), I8.as_pointer(), I32, I32, I32)
    sums = [[cgutils.alloca_once(b, FLOATS) for _ in range(2 * panels)] for _ in range(rows)]
    # One or two rows are bound by memory, where prefetching by hand only gets in the way of the processor's own.
    lines = range(0, input_bytes if rows > 2 else 0, _CACHE_LINE)

    with cgutils.for_range(b, I64(BLOCK // (PANEL * panels))) as sweep:
        first_panel = b.mul(sweep.index, I64(panels))
        starts = [b.mul(b.add(first_panel, I64(panel)), panel_stride) for panel in range(panels)]
        for row_sums in sums:
            for total in row_sums:
                b.store(FLOATS(None), total)
        with cgutils.for_range(b, depth) as step:
            columns = []
            for start in starts:
                columns += _load_panel(b, dtype, _at(b, b.gep(w, [start]), step.index, input_bytes))
                for line in lines:
                    wanted = b.gep(b.gep(ahead, [start]), [b.add(b.mul(step.index, ahead_stride), I64(line))])
                    b.call(prefetch, [wanted, I32(0), I32(3), I32(1)])
            for row, row_sums in enumerate(sums):
                value = _load(b, _at(b, _at(b, x, x_stride, row), step.index, 4), FLOAT)
                spread = b.shuffle_vector(b.insert_element(FLOATS(None), value, I32(0)), FLOATS(None), WORDS(None))
                for total, column in zip(row_sums, columns, strict=True):
                    b.store(b.call(multiply_add, [spread, column, b.load(total)]), total)
        for row, row_sums in enumerate(sums):
            outputs = b.bitcast(_at(b, _at(b, y, y_stride, row), first_panel, 4 * PANEL), FLOATS.as_pointer())
            for vector, total in enumerate(row_sums):
                output = b.gep(outputs, [I64(vector)])
                b.store(b.fadd(b.load(output, align=4), b.load(total)), output, align=4)


def _at(b: ir.IRBuilder, base: ir.Value, index: ir.Value | int, item_bytes: int) -> ir.Value:
    return b.gep(base, [b.mul(I64(index) if isinstance(index, int) else index, I64(item_bytes))])


def _load(b: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def _load_panel(b: ir.IRBuilder, dtype: str, address: ir.Value) -> list[ir.Value]:
    """One input's PANEL weights, as two float32 vectors."""
    if dtype == "bfloat16":  # columns j and j + LANES share a word, so widening is one shift or one mask
        words = _load(b, address, WORDS)
        return [b.bitcast(b.shl(words, _all(16)), FLOATS), b.bitcast(b.and_(words, _all(-0x10000)), FLOATS)]
    halves = [address, _at(b, address, LANES, ITEM_BYTES[dtype])]
    if dtype == "float32":
        return [_load(b, half, FLOATS) for half in halves]
    if dtype == "int8":
        return [b.sitofp(_load(b, half, ir.VectorType(I8, LANES)), FLOATS) for half in halves]
    if CONVERTS_FLOAT16:
        return [b.fpext(_load(b, half, ir.VectorType(ir.HalfType(), LANES)), FLOATS) for half in halves]
    return [_widen_float16(b, b.zext(_load(b, half, ir.VectorType(I16, LANES)), WORDS)) for half in halves]


def _widen_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """For x86 without F16C, where LLVM would call a C library that may be absent."""
    size = b.and_(bits, _all(0x7FFF))
    exponent_gap = b.select(b.icmp_signed(">=", size, _all(0x7C00)), _all(224 << 23), _all(112 << 23))
    normal = b.add(b.shl(size, _all(13)), exponent_gap)
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), WORDS)
    magnitude = b.select(b.icmp_signed("<", size, _all(0x400)), subnormal, normal)
    return b.bitcast(b.or_(magnitude, b.shl(b.xor(bits, size), _all(16))), FLOATS)


def _all(value: int) -> ir.Constant:
    return WORDS([value] * LANES)
