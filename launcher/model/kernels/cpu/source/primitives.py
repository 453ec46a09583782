"""What Numba lacks: raw addresses, atomics, the control block and a vectorisable exponential."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu import control_block, target
from launcher.model.kernels.cpu.signatures import MOST_JOB_WORDS
from launcher.model.kernels.cpu.source.numba_internals import native, primitive, stack_variable

Kernel = Callable[[int, int, int, int], int]
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def _pointer_to(element: Any, kind: ir.Type) -> Any:
    return primitive(types.CPointer(element)(types.int64), lambda b, args: b.inttoptr(args[0], kind.as_pointer()))


floats = _pointer_to(types.float32, ir.FloatType())
shorts = _pointer_to(types.int16, I16)
ints = _pointer_to(types.int32, I32)
longs = _pointer_to(types.int64, I64)

bits_of = primitive(types.int32(types.float32), lambda b, args: b.bitcast(args[0], I32))
float_of = primitive(types.float32(types.int32), lambda b, args: b.bitcast(args[0], ir.FloatType()))


def _control_word(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
    words = builder.module.globals.get(control_block.SYMBOL)
    if words is None:
        words = ir.GlobalVariable(builder.module, ir.ArrayType(I64, control_block.WORDS), control_block.SYMBOL)
        words.linkage = "weak"  # every unit defines it, and all share the first
        words.initializer = words.value_type(None)
        words.align = 128
    return builder.gep(words, [I64(0), index])


def _compare_and_swap(builder: ir.IRBuilder, args: Any) -> ir.Value:
    index, expected, new = args
    outcome = builder.cmpxchg(_control_word(builder, index), expected, new, "seq_cst")
    return builder.extract_value(outcome, 1)


# Atomic operations on a word of the control block. `atomic_exchange` and `atomic_add` return the old value.
atomic_load = primitive(
    types.int64(types.int64), lambda b, args: b.load_atomic(_control_word(b, args[0]), "seq_cst", 8)
)
atomic_exchange = primitive(
    types.int64(types.int64, types.int64),
    lambda b, args: b.atomic_rmw("xchg", _control_word(b, args[0]), args[1], "seq_cst"),
)
atomic_add = primitive(
    types.int64(types.int64, types.int64),
    lambda b, args: b.atomic_rmw("add", _control_word(b, args[0]), args[1], "seq_cst"),
)
compare_and_swap = primitive(types.boolean(types.int64, types.int64, types.int64), _compare_and_swap)


def _call_kernel(builder: ir.IRBuilder, args: Any) -> ir.Value:
    address, *arguments = args
    kernel = builder.inttoptr(address, ir.FunctionType(I64, [I64] * 4).as_pointer())
    return builder.call(kernel, arguments)


def _pause(builder: ir.IRBuilder, _args: Any) -> ir.Value:
    builder.asm(ir.FunctionType(ir.VoidType(), []), "pause" if target.IS_X86 else "", "", [], side_effect=True)
    return I64(0)


def _stack_words(builder: ir.IRBuilder, _args: Any) -> ir.Value:
    return builder.ptrtoint(stack_variable(builder, ir.ArrayType(I64, MOST_JOB_WORDS)), I64)


call_kernel = primitive(types.int64(*[types.int64] * 5), _call_kernel)
pause = primitive(types.int64(), _pause)
stack_words = primitive(types.int64(), _stack_words)


@native()
def clear(address: int, count: int) -> None:
    for index in range(count):
        floats(address)[index] = 0


_F = np.float32
_LOG2_E, _LN2_HIGH, _LN2_LOW = _F(1.4426950408889634), _F(0.693359375), _F(-2.1219444005469057e-4)
ROUNDER = _F(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
_TAYLOR = tuple(_F(1 / factorial) for factorial in (5040, 720, 120, 24, 6, 2, 1, 1))


@native("contract")
def exp(x: np.float32) -> np.float32:
    """e^x to float32 accuracy, keeping NaN. Results under 1e-26 are 0, as denormal products are slow."""
    if x > _F(80):
        x = _F(80)
    rounded = x * _LOG2_E + ROUNDER
    power = rounded - ROUNDER
    rest = x - power * _LN2_HIGH - power * _LN2_LOW
    series = _F(0)
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    result: np.float32 = series * float_of(np.int32((bits_of(rounded) + 127) << 23))
    return _F(0) if x < _F(-60) else result
