"""y = gelu(x @ w + bias) + residual. An item is one block of output columns."""

from typing import Any

import numpy as np

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.layout import Product, panel_bytes
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.gelu import gelu_erf, gelu_tanh
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import Kernel, clear, floats, ints
from launcher.model.kernels.cpu.source.slab import SUMS_STRIDE, slab_adder
from launcher.model.kernels.cpu.target import BLOCK, DEPTH, PANEL

_GELU_TANH = signatures.FUSED_ACTIVATIONS.index("gelu_tanh")
_GELU_ERF = signatures.FUSED_ACTIVATIONS.index("gelu_erf")


@native()
def _store_block(args: Any, sums: int, rows: int, column: int) -> None:
    """Writes one block of y from its sums of products."""
    bias = floats(args.bias + 4 * column)
    for row in range(rows):
        values = floats(sums + 4 * row * BLOCK)
        for index in range(BLOCK):
            values[index] += bias[index]
    if args.activation == _GELU_TANH:
        gelu_tanh(sums, rows * BLOCK)
    elif args.activation == _GELU_ERF:
        gelu_erf(sums, rows * BLOCK)
    count = min(BLOCK, args.outputs - column)
    for row in range(rows):
        values = floats(sums + 4 * row * BLOCK)
        offset = 4 * (row * args.outputs + column)
        y = floats(args.y + offset)
        if args.residual_width > 1:
            residual = floats(args.residual + offset)
            for index in range(count):
                y[index] = values[index] + residual[index]
        else:
            shift = floats(args.residual)[row] if args.residual_width else np.float32(0)
            for index in range(count):
                y[index] = values[index] + shift


@native()
def _clear_second_terms(args: Any, sums: int, rows: int) -> None:
    for row in range(rows):
        if ints(args.is_wide)[row]:
            clear(sums + 4 * (args.rows + row) * BLOCK, BLOCK)


@native()
def _join_terms(args: Any, sums: int, rows: int) -> None:
    """Adds to each wide row's sums those of its second term."""
    for row in range(rows):
        if ints(args.is_wide)[row]:
            first = floats(sums + 4 * row * BLOCK)
            second = floats(sums + 4 * (args.rows + row) * BLOCK)
            for index in range(BLOCK):
                first[index] += second[index]


def linear_kernel(product: Product) -> Kernel:
    read_job = job_reader(signatures.linear(product))
    add_slab = slab_adder(product)
    slab_bytes = panel_bytes(product.weights, DEPTH)
    x_slab_bytes = 4 * product.input_words(DEPTH)
    terms = product.terms
    may_be_wide = terms > 1

    def linear(job: int, first: int, last: int, thread: int) -> int:
        args = read_job(job)
        rows = ints(args.num_tokens)[0]
        inputs = args.inputs
        sums = args.scratch + thread * terms * args.rows * SUMS_STRIDE
        panel_stride = inputs * slab_bytes // DEPTH
        block_bytes = panel_stride * (BLOCK // PANEL)
        for block in range(first, last):
            weights = args.weight + block * block_bytes
            clear(sums, rows * BLOCK)
            if may_be_wide:
                _clear_second_terms(args, sums, rows)
            for start in range(0, inputs, DEPTH):
                depth = min(DEPTH, inputs - start)
                slab = weights + start // DEPTH * slab_bytes
                next_slab = slab + slab_bytes if start + depth < inputs else weights + block_bytes
                add_slab(args, thread, start // DEPTH * x_slab_bytes, slab, panel_stride, depth, sums, next_slab)
            if may_be_wide:
                _join_terms(args, sums, rows)
            _store_block(args, sums, rows, block * BLOCK)
        return 0

    return linear
