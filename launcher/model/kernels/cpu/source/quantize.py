"""Rounds a packed matrix to the nearest integers, as `model/rounding.py` does, but fast enough to make a draft model
between two tokens. An item is one panel.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.layout import field_shifts, panel_bytes, run_inputs, step_bytes, step_inputs
from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import for_range, primitive, stack_variable
from launcher.model.kernels.cpu.source.primitives import I8, I32, I64, ROUNDER, Kernel
from launcher.model.kernels.cpu.source.vectors import FLOATS, WORDS, at, splat
from launcher.model.kernels.cpu.target import LANES, PANEL
from launcher.storage import Storage


def quantize_kernel(source: Storage, result: Storage) -> Kernel:
    read_job = job_reader(signatures.quantize(source, result))
    quantize_group = primitive(types.int64(*[types.int64] * 6), partial(_emit_group, source, result))
    group = result.group
    group_bytes = panel_bytes(result, group)
    run_bytes = panel_bytes(source, run_inputs(source))

    def quantize(job: int, first: int, last: int, _thread: int) -> int:
        args = read_job(job)
        for panel in range(first, last):
            read = args.source + panel * args.source_runs * run_bytes
            for start in range(0, args.inputs, group):
                write = args.packed + (panel * args.runs + start // group) * group_bytes
                quantize_group(read, start, min(group, args.inputs - start), args.means, args.factors, write)
        return 0

    return quantize


def _load_input(b: ir.IRBuilder, storage: Storage, panel: ir.Value, index: ir.Value) -> list[ir.Value]:
    """A panel's weights for one input, as two float32 vectors."""
    per_step = I64(step_inputs(storage))
    size = step_bytes(storage)
    if storage.group:
        panel = at(b, panel, b.udiv(index, I64(storage.group)), panel_bytes(storage, storage.group))
        index = b.urem(index, I64(storage.group))
    halves = [at(b, at(b, panel, b.udiv(index, per_step), size), half, size // 2) for half in range(2)]
    if step_inputs(storage) == 1:
        return [v.load_floats(b, storage.name, half) for half in halves]
    shift = v.spread(b, b.trunc(b.mul(b.urem(index, per_step), I64(storage.bits)), I32))
    fields = [b.lshr(v.load(b, half, WORDS), shift) for half in halves]
    if not storage.group:
        return [v.widen_bfloat16(b, field, 0) for field in fields]
    assert storage.bits == 8
    scales = v.load_scales(b, at(b, panel, storage.group // step_inputs(storage), size))
    integers = [b.sub(splat(storage.highest), b.and_(field, splat(0xFF))) for field in fields]
    return [b.fmul(b.sitofp(each, FLOATS), scale) for each, scale in zip(integers, scales, strict=True)]


def _emit_group(source: Storage, result: Storage, b: ir.IRBuilder, args: Any) -> ir.Value:
    """Rounds one group of one panel: it finds each column's peak, then stores the scales, then the words."""
    read, start, count, means, factors, write = args
    read, means, factors, write = (v.pointer(b, address) for address in (read, means, factors, write))
    values = b.bitcast(stack_variable(b, ir.ArrayType(FLOATS, 2 * result.group)), I8.as_pointer())
    peaks = [stack_variable(b, WORDS) for _ in range(2)]
    for peak in peaks:
        b.store(WORDS(None), peak)

    def value_at(index: ir.Value, half: int) -> ir.Value:
        return at(b, at(b, values, index, 4 * PANEL), half, 4 * LANES)

    with for_range(b, count) as loop:
        index = b.add(start, loop.index)
        mean = v.broadcast(b, at(b, means, index, 4), FLOATS)
        factor = v.broadcast(b, at(b, factors, index, 4), FLOATS)
        for half, weights in enumerate(_load_input(b, source, read, index)):
            value = b.fmul(b.fsub(weights, mean), factor)
            v.store(b, value_at(loop.index, half), value)
            rank = _rotated(b, b.bitcast(value, WORDS), 1)  # by size and then by sign; NaN ranks highest
            peak = b.load(peaks[half])
            b.store(b.select(b.icmp_unsigned(">", rank, peak), rank, peak), peaks[half])
    with for_range(b, I64(result.group), start=count) as loop:
        for half in range(2):
            v.store(b, value_at(loop.index, half), FLOATS(None))

    steps = result.group // step_inputs(result)
    shrink = splat(1 / result.lowest, FLOATS)
    signed_peaks = [b.bitcast(_rotated(b, b.load(peak), 31), FLOATS) for peak in peaks]
    scales = [v.to_bfloat16(b, b.fmul(peak, shrink)) for peak in signed_peaks]
    v.store(b, at(b, write, steps, 4 * PANEL), b.or_(b.lshr(scales[0], splat(16)), scales[1]))
    for half, scale in enumerate(scales):
        inverse = b.fdiv(splat(1.0, FLOATS), b.bitcast(scale, FLOATS))
        with for_range(b, I64(steps)) as loop:
            word = WORDS(None)
            for place, shift in enumerate(field_shifts(result).tolist()):
                index = b.add(b.mul(loop.index, I64(step_inputs(result))), I64(place))
                exact = b.fmul(v.load(b, value_at(index, half), FLOATS), inverse)
                word = b.or_(word, b.shl(_nearest_field(b, exact, result), splat(shift)))
            v.store(b, at(b, at(b, write, loop.index, 4 * PANEL), half, 4 * LANES), word)
    return I64(0)


def _rotated(b: ir.IRBuilder, words: ir.Value, bits: int) -> ir.Value:
    return b.or_(b.shl(words, splat(bits)), b.lshr(words, splat(32 - bits)))


def _nearest_field(b: ir.IRBuilder, value: ir.Value, storage: Storage) -> ir.Value:
    """The nearest integer that the storage has, as it is stored."""
    for order, bound in (("<", storage.highest), (">", storage.lowest)):
        value = b.select(b.fcmp_ordered(order, value, splat(float(bound), FLOATS)), value, splat(float(bound), FLOATS))
    rounder = splat(float(ROUNDER), FLOATS)
    nearest = b.sub(b.bitcast(b.fadd(value, rounder), WORDS), b.bitcast(rounder, WORDS))
    return b.sub(splat(storage.highest), nearest)
