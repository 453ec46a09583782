"""y = gelu(x @ w + bias) + residual. An item is one block of output columns."""

import math
from typing import Any

import numpy as np

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import Kernel, clear, exp, floats, ints
from launcher.model.kernels.cpu.source.tile import inputs_per_step, tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS, panel_bytes
from launcher.storage import Storage

# Inputs summed in one go. The slab of weights stays in cache for every row, and short sums round less.
DEPTH = 384

_GELU_TANH = signatures.FUSED_ACTIVATIONS.index("gelu_tanh")
_GELU_ERF = signatures.FUSED_ACTIVATIONS.index("gelu_erf")
_GELU_LINEAR = np.float32(-2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = np.float32(_GELU_LINEAR * 0.044715)
# The normal distribution's tail beyond a is e^(-a^2 / 2) t P(t), where t = 1 / (1 + a / 4). These are P's coefficients,
# highest first: a least-squares fit for a from 0 to 13, with a relative error under 1.5e-7.
_TAIL_FIT = (
    *(0.0273633716, -0.161314898, 0.314873956, -0.228686616, 0.218670011),
    *(0.0252148158, 0.105864037, 0.0981975494, 0.0998177102),
)
_TAIL = tuple(np.float32(coefficient) for coefficient in _TAIL_FIT)


@native("contract")
def _gelu_tanh(address: int, count: int) -> None:
    values = floats(address)
    for index in range(count):  # (1 + tanh(u)) / 2 = 1 / (1 + e^-2u)
        x = values[index]
        values[index] = x / (np.float32(1) + exp(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))


@native("contract")
def _gelu_erf(address: int, count: int) -> None:
    values = floats(address)
    for index in range(count):  # x times the normal distribution's share below x, with no call, so it vectorises
        x = values[index]
        t = np.float32(1) / (np.float32(1) + np.float32(0.25) * abs(x))
        series = np.float32(0)
        for coefficient in _TAIL:
            series = series * t + coefficient
        tail = series * t * exp(np.float32(-0.5) * x * x)
        share = tail if x < 0 else np.float32(1) - tail
        values[index] = x * share


@native()
def _store_block(args: Any, sums: int, rows: int, column: int) -> None:
    """Writes one block of y from its sums of products."""
    bias = floats(args.bias + 4 * column)
    for row in range(rows):
        values = floats(sums + 4 * row * BLOCK)
        scale = floats(args.x_scales)[row]
        for index in range(BLOCK):
            values[index] = values[index] * scale + bias[index]
    if args.activation == _GELU_TANH:
        _gelu_tanh(sums, rows * BLOCK)
    elif args.activation == _GELU_ERF:
        _gelu_erf(sums, rows * BLOCK)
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


def linear_kernel(storage: Storage) -> Kernel:
    read_job = job_reader(signatures.linear(storage))
    product = tile_product(storage)
    step_inputs = inputs_per_step(storage)
    x_bytes = 2 if storage.group else 4
    slab_bytes = panel_bytes(storage, DEPTH)

    def linear(job: int, first: int, last: int, thread: int) -> int:
        args = read_job(job)
        rows = ints(args.num_tokens)[0]
        inputs = args.inputs
        sums = args.scratch + 4 * thread * args.rows * BLOCK
        panel_stride = inputs * slab_bytes // DEPTH
        block_bytes = panel_stride * (BLOCK // PANEL)
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        for block in range(first, last):
            weights = args.weight + block * block_bytes
            clear(sums, rows * BLOCK)
            for start in range(0, inputs, DEPTH):
                depth = min(DEPTH, inputs - start)
                slab = weights + start // DEPTH * slab_bytes
                next_slab = slab + slab_bytes if start + depth < inputs else weights + block_bytes
                # The tiles are of even height, and each prefetches its part of the next slab while it computes.
                prefetch_bytes = depth * slab_bytes // DEPTH // max(1, tiles)
                prefetch_stride = (prefetch_bytes * step_inputs + depth - 1) // depth
                for tile in range(tiles):
                    row = rows * tile // tiles
                    height = rows * (tile + 1) // tiles - row
                    x = args.x + x_bytes * (row * inputs + start)
                    y = sums + 4 * row * BLOCK
                    ahead = next_slab + prefetch_bytes * tile
                    product(
                        height, x, x_bytes * inputs, slab, panel_stride, depth, y, 4 * BLOCK, ahead, prefetch_stride
                    )
            _store_block(args, sums, rows, block * BLOCK)
        return 0

    return linear
