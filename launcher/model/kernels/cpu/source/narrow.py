"""Rounds a product's inputs, as (x - means) * factors, to the type that its tile multiplies. An item is one row."""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.layout import Product
from launcher.model.kernels.cpu.source import vectors as v
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.dot_products import byte_dot
from launcher.model.kernels.cpu.source.numba_internals import declare, for_range, native, primitive, stack_variable
from launcher.model.kernels.cpu.source.primitives import I8, I16, I32, I64, ROUNDER, Kernel, floats, ints
from launcher.model.kernels.cpu.source.vectors import FLOAT, at, splat

_LARGEST = 127
_LEAST_PEAK = 0x0DA24260  # the bits of 1e-30, whose inverse times the largest integer is still finite


@native("reassoc", "contract")
def _sum_of_squares(args: Any, x: int) -> np.float32:
    total = np.float32(0)
    for index in range(args.width):
        value = (floats(x)[index] - floats(args.means)[index]) * floats(args.factors)[index]
        total += value * value
    return total


def narrow_kernel(product: Product) -> Kernel:
    read_job = job_reader(signatures.linear(product))
    emit = _emit_integers if product.weights.group else _emit_bfloat16
    span = product.span
    span_bytes = 4 * product.input_words(span)
    narrow_span = primitive(types.int64(*[types.int64] * 6), partial(emit, product))
    may_be_wide = product.terms > 1

    def narrow(job: int, first: int, last: int, _thread: int) -> int:
        args = read_job(job)
        term_bytes = 4 * args.rows * args.words
        for row in range(first, last):
            x = args.x + 4 * row * args.width
            y = args.narrowed + 4 * row * args.words
            is_wide = may_be_wide and _sum_of_squares(args, x) > floats(args.limit)[0]
            ints(args.is_wide)[row] = is_wide
            for index in range(args.width // span):
                offset = 4 * span * index
                write = y + index * span_bytes
                narrow_span(x + offset, args.means + offset, args.factors + offset, write, 1 + is_wide, term_bytes)
        return 0

    return narrow


def _smoothed(b: ir.IRBuilder, product: Product, addresses: Any) -> ir.Value:
    kind = ir.VectorType(FLOAT, product.span)
    x, means, factors = (v.load(b, v.pointer(b, address), kind) for address in addresses)
    return b.fmul(b.fsub(x, means), factors)


def _emit_bfloat16(product: Product, b: ir.IRBuilder, args: Any) -> ir.Value:
    *addresses, write, _terms, _term_bytes = args
    words = v.to_bfloat16(b, _smoothed(b, product, addresses))
    halves = b.trunc(b.lshr(words, splat(16, words.type)), ir.VectorType(I16, words.type.count))
    v.store(b, v.pointer(b, write), halves)
    return I64(0)


def _emit_integers(product: Product, b: ir.IRBuilder, args: Any) -> ir.Value:
    """One group's bytes, scale and shortfall, for each term.

    A second term holds what the first has left out. The first is then summed exactly, or its errors would remain.
    """
    *addresses, write, terms, term_bytes = args
    size = product.weights.group
    dot = byte_dot(product.weights)
    kind = ir.VectorType(FLOAT, size)
    words = ir.VectorType(I32, size)
    rounder = splat(float(ROUNDER), kind)
    left = stack_variable(b, kind)
    b.store(_smoothed(b, product, addresses), left)
    with for_range(b, terms) as term:
        is_last = b.icmp_signed("==", b.add(term.index, I64(1)), terms)
        shift = b.select(is_last, I32(0), I32(dot.dropped_bits))
        largest = b.select(is_last, FLOAT(_LARGEST), FLOAT(_LARGEST >> dot.dropped_bits))
        values = b.load(left)
        peak = _peak(b, values)
        shifted = b.fadd(b.fmul(values, v.spread(b, b.fdiv(largest, peak), size)), rounder)
        step_size = b.fdiv(peak, largest)
        b.store(b.fsub(values, b.fmul(b.fsub(shifted, rounder), v.spread(b, step_size, size))), left)

        integers = b.shl(b.sub(b.bitcast(shifted, words), b.bitcast(rounder, words)), v.spread(b, shift, size))
        scale = b.fneg(b.fdiv(step_size, b.sitofp(b.shl(I32(1), shift), FLOAT)))  # the weights' sign is turned
        target = b.gep(v.pointer(b, write), [b.mul(term.index, term_bytes)])
        v.store(b, target, b.trunc(integers, ir.VectorType(I8, size)))
        v.store(b, at(b, target, size, 1), scale)
        v.store(b, at(b, target, size + 4, 1), dot.shortfall(b, integers))
    return I64(0)


def _peak(b: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """The largest size of a value, or of the sum of a pair, so that a pair's products with any bytes fit 16 bits.

    Sizes are compared as integers, so that NaN wins and lives on in the scale.
    """
    size = values.type.count
    words = ir.VectorType(I32, size)
    partners = b.shuffle_vector(values, values, words([index ^ 1 for index in range(size)]))
    own, paired = (
        b.and_(b.bitcast(each, words), splat(0x7FFFFFFF, words)) for each in (values, b.fadd(values, partners))
    )
    sizes = b.select(b.icmp_signed(">", own, paired), own, paired)
    largest = b.call(declare(b, f"llvm.vector.reduce.smax.v{size}i32", I32, words), [sizes])
    return b.bitcast(b.select(b.icmp_signed(">", largest, I32(_LEAST_PEAK)), largest, I32(_LEAST_PEAK)), FLOAT)
