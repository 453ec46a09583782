"""Rounds weights and activations to the integers that the integer tiles multiply.

A word of weights holds a few consecutive inputs of one column: the even ones in its low half and the odd ones in
its high half, lowest bits first. A weight is the 16-bit integer that results from shifting its field to the top.
The fields below it stay in as a fraction, which its rounding allows for. That saves the tile most of its shifts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.primitives import (
    I8,
    I64,
    ROUNDER,
    bits_of,
    float_of,
    floats,
    ints,
    longs,
    native,
    primitive,
    shorts,
)
from launcher.model.kernels.cpu.source.vectors import FLOATS, WORDS, at, every
from launcher.model.kernels.cpu.target import LANES, PANEL, panel_bytes
from launcher.storage import INT8, Storage

_SPAN = INT8.group
_LARGEST_SPAN = np.float32(32700)  # so neither a value nor a group's sum of products overflows


@native("reassoc")
def _total_size(address: int, count: int) -> np.float32:
    total = np.float32(1e-30)
    for index in range(count):
        total += abs(floats(address)[index])
    return total


def narrow(job: int, first: int, last: int, _thread: int) -> int:
    """Activations to int16, with a scale for each row. In 8 bits, these models' outliers would swamp the rest."""
    buffers = longs(job)
    inputs, padded = ints(buffers[1])[1], ints(buffers[1])[2]
    for row in range(first, last):
        x, y = buffers[2] + 4 * row * inputs, shorts(buffers[3] + 2 * row * padded)
        largest = 0
        for start in range(0, inputs, _SPAN):  # compared as integers, so that NaN wins and lives on in the scale
            largest = max(largest, bits_of(_total_size(x + 4 * start, min(_SPAN, inputs - start))) & 0x7FFFFFFF)
        floats(buffers[4])[row], factor = float_of(largest) / _LARGEST_SPAN, _LARGEST_SPAN / float_of(largest)
        for index in range(inputs):
            y[index] = np.int16(bits_of(floats(x)[index] * factor + ROUNDER))
        for index in range(inputs, padded):
            y[index] = 0
    return 0


def quantize_kernel(source: Storage, result: Storage) -> Callable[[int, int, int, int], int]:
    """Called from Python, so its job is plain numbers. An item is one panel."""
    quantize_group = primitive(types.int64(*[types.int64] * 5), partial(_emit_group, source, result))
    group, input_bytes, group_bytes = result.group, panel_bytes(source, 1), panel_bytes(result, result.group)

    def quantize(job: int, first: int, last: int, _thread: int) -> int:
        words = longs(job)
        read, write, inputs, centres, factors = words[0], words[1], words[2], words[3], words[4]
        groups = (inputs + group - 1) // group
        for panel in range(first, last):
            for start in range(0, inputs, group):
                quantize_group(
                    read + (panel * inputs + start) * input_bytes, min(group, inputs - start), centres + 4 * start,
                    factors + 4 * start, write + (panel * groups + start // group) * group_bytes,
                )  # fmt: skip
        return 0

    return quantize


def _emit_group(source: Storage, result: Storage, b: ir.IRBuilder, args: Any) -> ir.Value:
    count, (read, centres, factors, write) = args[1], (v.pointer(b, args[index]) for index in (0, 2, 3, 4))
    values = b.bitcast(cgutils.alloca_once(b, ir.ArrayType(FLOATS, 2 * result.group)), I8.as_pointer())
    peaks = [cgutils.alloca_once_value(b, WORDS(None)) for _ in range(2)]

    def value_at(index: ir.Value, half: int) -> ir.Value:
        return at(b, at(b, values, index, 4 * PANEL), half, 4 * LANES)

    with cgutils.for_range(b, count) as loop:
        centre, factor = (v.load_to_every_lane(b, at(b, each, loop.index, 4), FLOATS) for each in (centres, factors))
        for half, weights in enumerate(v.load_panel(b, source.name, at(b, read, loop.index, panel_bytes(source, 1)))):
            value, peak = b.fmul(b.fsub(weights, centre), factor), b.load(peaks[half])
            v.store(b, value_at(loop.index, half), value)
            size = b.and_(b.bitcast(value, WORDS), every(0x7FFFFFFF))  # as an integer, so that NaN is the largest
            b.store(b.select(b.icmp_signed(">", size, peak), size, peak), peaks[half])
    with cgutils.for_range(b, I64(result.group), start=count) as loop:
        for half in range(2):
            v.store(b, value_at(loop.index, half), FLOATS(None))

    per_word, shrink = 32 // result.bits, 1 / (result.largest * (1 << 16 - result.bits))
    scales = [_to_bfloat16(b, b.fmul(b.bitcast(b.load(peak), FLOATS), every(shrink, FLOATS))) for peak in peaks]
    v.store(b, at(b, write, result.group // per_word, 4 * PANEL), b.or_(b.lshr(scales[0], every(16)), scales[1]))
    for half, scale in enumerate(scales):
        inverse = b.fdiv(every(2.0 ** (result.bits - 16), FLOATS), b.bitcast(scale, FLOATS))
        with cgutils.for_range(b, I64(result.group // per_word)) as loop:
            places = (b.add(b.mul(loop.index, I64(per_word)), I64(place)) for place in range(per_word))
            exact = [b.fmul(v.load(b, value_at(place, half), FLOATS), inverse) for place in places]
            low, high = (_pack_fields(b, exact[parity::2], result.bits) for parity in range(2))
            word = b.or_(low, b.shl(high, every(16)))
            v.store(b, at(b, at(b, write, loop.index, 4 * PANEL), half, 4 * LANES), word)
    return I64(0)


def _pack_fields(b: ir.IRBuilder, exact: list[ir.Value], bits: int) -> ir.Value:
    packed, lowest = WORDS(None), -(1 << bits - 1)
    for index, value in enumerate(exact):
        fraction = b.fmul(b.sitofp(packed, FLOATS), every(2.0 ** (-bits * index), FLOATS))
        field = b.and_(_nearest_within(b, b.fsub(value, fraction), lowest, -lowest - 1), every((1 << bits) - 1))
        packed = b.or_(packed, b.shl(field, every(bits * index)))
    return packed


def _to_bfloat16(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Rounds to the nearest even, in the high half of each word."""
    bits = b.bitcast(value, WORDS)
    nudge = b.add(b.and_(b.lshr(bits, every(16)), every(1)), every(0x7FFF))
    return b.and_(b.select(b.fcmp_ordered("ord", value, value), b.add(bits, nudge), bits), every(-0x10000))


def _nearest_within(b: ir.IRBuilder, value: ir.Value, low: int, high: int) -> ir.Value:
    """The integer, in the low bits of each word."""
    for order, bound in (("<", high), (">", low)):
        value = b.select(b.fcmp_ordered(order, value, every(float(bound), FLOATS)), value, every(float(bound), FLOATS))
    return b.bitcast(b.fadd(value, every(float(ROUNDER), FLOATS)), WORDS)
