"""Rounds weights and activations to the integers that the integer tiles multiply.

A word of weights holds a few consecutive inputs of one column: the even ones in its low half and the odd ones in
its high half, lowest bits first. A weight is the 16-bit integer that results from shifting its field to the top.
The fields below it stay in as a fraction, which its rounding allows for. That saves the tile most of its shifts.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import for_range, native, primitive, stack_variable
from launcher.model.kernels.cpu.source.primitives import (
    I8,
    I64,
    ROUNDER,
    Kernel,
    bits_of,
    float_of,
    floats,
    shorts,
)
from launcher.model.kernels.cpu.source.vectors import FLOATS, WORDS, at, splat
from launcher.model.kernels.cpu.target import LANES, PANEL, panel_bytes
from launcher.storage import INT8, Storage

_SPAN = INT8.group
_LARGEST_SPAN = np.float32(32700)  # so neither a value nor a group's sum of products overflows
_read_activations_job = job_reader(signatures.QUANTIZE_ACTIVATIONS)


@native("reassoc")
def _total_size(address: int, count: int) -> np.float32:
    total = np.float32(1e-30)
    for index in range(count):
        total += abs(floats(address)[index])
    return total


def quantize_activations(job: int, first: int, last: int, _thread: int) -> int:
    """Activations to int16, with a scale for each row. In 8 bits, these models' outliers would swamp the rest."""
    args = _read_activations_job(job)
    for row in range(first, last):
        x = args.x + 4 * row * args.inputs
        y = shorts(args.y + 2 * row * args.padded_inputs)
        largest = 0
        for start in range(0, args.inputs, _SPAN):
            size = _total_size(x + 4 * start, min(_SPAN, args.inputs - start))
            largest = max(largest, bits_of(size) & 0x7FFFFFFF)  # as integers, so that NaN wins and lives on
        floats(args.scales)[row] = float_of(largest) / _LARGEST_SPAN
        factor = _LARGEST_SPAN / float_of(largest)
        for index in range(args.inputs):
            y[index] = np.int16(bits_of(floats(x)[index] * factor + ROUNDER))
        for index in range(args.inputs, args.padded_inputs):
            y[index] = 0
    return 0


def quantize_kernel(source: Storage, result: Storage) -> Kernel:
    """The kernel that rounds a packed matrix of floats. An item is one panel."""
    read_job = job_reader(signatures.quantize(source, result))
    quantize_group = primitive(types.int64(*[types.int64] * 5), partial(_emit_group, source, result))
    group = result.group
    input_bytes = panel_bytes(source, 1)
    group_bytes = panel_bytes(result, group)

    def quantize(job: int, first: int, last: int, _thread: int) -> int:
        args = read_job(job)
        for panel in range(first, last):
            for start in range(0, args.inputs, group):
                read = args.source + (panel * args.inputs + start) * input_bytes
                write = args.packed + (panel * args.groups + start // group) * group_bytes
                count = min(group, args.inputs - start)
                quantize_group(read, count, args.means + 4 * start, args.factors + 4 * start, write)
        return 0

    return quantize


def _emit_group(source: Storage, result: Storage, b: ir.IRBuilder, args: Any) -> ir.Value:
    """Rounds one group of one panel: it finds each column's peak, then stores the scales, then the words."""
    read, count, means, factors, write = args
    read, means, factors, write = (v.pointer(b, address) for address in (read, means, factors, write))
    values = b.bitcast(stack_variable(b, ir.ArrayType(FLOATS, 2 * result.group)), I8.as_pointer())
    peaks = [stack_variable(b, WORDS) for _ in range(2)]
    for peak in peaks:
        b.store(WORDS(None), peak)

    def value_at(index: ir.Value, half: int) -> ir.Value:
        return at(b, at(b, values, index, 4 * PANEL), half, 4 * LANES)

    with for_range(b, count) as loop:
        mean = v.broadcast(b, at(b, means, loop.index, 4), FLOATS)
        factor = v.broadcast(b, at(b, factors, loop.index, 4), FLOATS)
        row = at(b, read, loop.index, panel_bytes(source, 1))
        for half, weights in enumerate(v.load_panel(b, source.name, row)):
            value = b.fmul(b.fsub(weights, mean), factor)
            peak = b.load(peaks[half])
            v.store(b, value_at(loop.index, half), value)
            size = b.and_(b.bitcast(value, WORDS), splat(0x7FFFFFFF))  # as an integer, so that NaN is the largest
            b.store(b.select(b.icmp_signed(">", size, peak), size, peak), peaks[half])
    with for_range(b, I64(result.group), start=count) as loop:
        for half in range(2):
            v.store(b, value_at(loop.index, half), FLOATS(None))

    per_word = 32 // result.bits
    shrink = 1 / (result.largest * (1 << 16 - result.bits))
    scales = [_to_bfloat16(b, b.fmul(b.bitcast(b.load(peak), FLOATS), splat(shrink, FLOATS))) for peak in peaks]
    v.store(b, at(b, write, result.group // per_word, 4 * PANEL), b.or_(b.lshr(scales[0], splat(16)), scales[1]))
    for half, scale in enumerate(scales):
        inverse = b.fdiv(splat(2.0 ** (result.bits - 16), FLOATS), b.bitcast(scale, FLOATS))
        with for_range(b, I64(result.group // per_word)) as loop:
            places = (b.add(b.mul(loop.index, I64(per_word)), I64(place)) for place in range(per_word))
            exact = [b.fmul(v.load(b, value_at(place, half), FLOATS), inverse) for place in places]
            low, high = (_pack_fields(b, exact[parity::2], result.bits) for parity in range(2))
            word = b.or_(low, b.shl(high, splat(16)))
            v.store(b, at(b, at(b, write, loop.index, 4 * PANEL), half, 4 * LANES), word)
    return I64(0)


def _pack_fields(b: ir.IRBuilder, exact: list[ir.Value], bits: int) -> ir.Value:
    """Half a word of consecutive fields, each rounded to allow for the fraction that those below it add."""
    packed = WORDS(None)
    lowest = -(1 << bits - 1)
    for index, value in enumerate(exact):
        fraction = b.fmul(b.sitofp(packed, FLOATS), splat(2.0 ** (-bits * index), FLOATS))
        field = b.and_(_nearest_within(b, b.fsub(value, fraction), lowest, -lowest - 1), splat((1 << bits) - 1))
        packed = b.or_(packed, b.shl(field, splat(bits * index)))
    return packed


def _to_bfloat16(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Rounds to the nearest even, in the high half of each word."""
    bits = b.bitcast(value, WORDS)
    nudge = b.add(b.and_(b.lshr(bits, splat(16)), splat(1)), splat(0x7FFF))
    return b.and_(b.select(b.fcmp_ordered("ord", value, value), b.add(bits, nudge), bits), splat(-0x10000))


def _nearest_within(b: ir.IRBuilder, value: ir.Value, low: int, high: int) -> ir.Value:
    """The nearest integer from `low` to `high`, in the low bits of each word."""
    for order, bound in (("<", high), (">", low)):
        value = b.select(b.fcmp_ordered(order, value, splat(float(bound), FLOATS)), value, splat(float(bound), FLOATS))
    return b.bitcast(b.fadd(value, splat(float(ROUNDER), FLOATS)), WORDS)
