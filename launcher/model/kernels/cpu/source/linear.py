"""y = gelu(x @ w + bias) + residual. An item is one block of output columns."""

import math
from collections.abc import Callable

import numpy as np

from launcher.model.kernels.cpu.source.primitives import clear, exp, floats, ints, longs, native
from launcher.model.kernels.cpu.source.tile import inputs_per_step, tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS, panel_bytes
from launcher.storage import Storage

# Inputs summed in one go. The slab of weights stays in cache for every row, and short sums round less.
DEPTH = 384

_GELU_LINEAR = np.float32(-2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = np.float32(_GELU_LINEAR * 0.044715)


@native("contract")
def _gelu(address: int, count: int) -> None:
    values = floats(address)
    for index in range(count):  # (1 + tanh(u)) / 2 = 1 / (1 + e^-2u)
        x = values[index]
        values[index] = x / (np.float32(1) + exp(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))


def linear_kernel(storage: Storage) -> Callable[[int, int, int, int], int]:
    product, is_integer, step_inputs = tile_product(storage), bool(storage.group), inputs_per_step(storage)
    x_bytes, slab_bytes = 2 if is_integer else 4, panel_bytes(storage, DEPTH)

    def linear(job: int, first: int, last: int, thread: int) -> int:
        buffers = longs(job)
        sizes, rows = ints(buffers[1]), ints(buffers[2])[0]
        x, x_scales, w, residuals = buffers[3], floats(buffers[4]), buffers[5], buffers[7]
        inputs, outputs, gelu, residual_width, most_rows = sizes[1], sizes[2], sizes[3] != 0, sizes[4], sizes[5]
        sums = buffers[9] + 4 * thread * most_rows * BLOCK
        panel_stride = inputs * slab_bytes // DEPTH
        block_bytes = panel_stride * (BLOCK // PANEL)
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        for block in range(first, last):
            clear(sums, rows * BLOCK)
            for start in range(0, inputs, DEPTH):
                depth, slab = min(DEPTH, inputs - start), w + block * block_bytes + start // DEPTH * slab_bytes
                next_slab = slab + slab_bytes if start + depth < inputs else w + (block + 1) * block_bytes
                share = depth * slab_bytes // DEPTH // max(1, tiles)
                for tile in range(tiles):
                    # Tiles of even height, each fetching its share of the next slab while it computes.
                    row, end = rows * tile // tiles, rows * (tile + 1) // tiles
                    product(
                        end - row, x + x_bytes * (row * inputs + start), x_bytes * inputs, slab, panel_stride, depth,
                        sums + 4 * row * BLOCK, 4 * BLOCK, next_slab + share * tile, -(-share * step_inputs // depth),
                    )  # fmt: skip

            column = block * BLOCK
            count, bias = min(BLOCK, outputs - column), floats(buffers[6] + 4 * column)
            for row in range(rows):
                values, scale = floats(sums + 4 * row * BLOCK), x_scales[row] if is_integer else np.float32(1)
                for index in range(BLOCK):
                    values[index] = values[index] * scale + bias[index]
            if gelu:
                _gelu(sums, rows * BLOCK)
            for row in range(rows):
                values, y = floats(sums + 4 * row * BLOCK), floats(buffers[8] + 4 * (row * outputs + column))
                if residual_width > 1:
                    residual = floats(residuals + 4 * (row * outputs + column))
                    for index in range(count):
                        y[index] = values[index] + residual[index]
                else:
                    shift = floats(residuals)[row] if residual_width else np.float32(0)
                    for index in range(count):
                        y[index] = values[index] + shift
        return 0

    return linear
