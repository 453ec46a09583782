"""y = gelu(x @ w * scale + bias) + residual. An item is one block of output columns."""

import math
from collections.abc import Callable

import numpy as np

from launcher.model.kernels.cpu.source.primitives import exp, floats, ints, longs, native
from launcher.model.kernels.cpu.source.tile import ITEM_BYTES, tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS

# Inputs summed in one go. The slab of weights stays in cache for every row, and short sums round less.
DEPTH = 384

_GELU_LINEAR = np.float32(-2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = np.float32(_GELU_LINEAR * 0.044715)


@native("contract")
def _finish_row(y: int, scale: int, bias: int, residual: int, gelu: bool) -> None:
    values = floats(y)
    if scale:
        for column in range(BLOCK):
            values[column] *= floats(scale)[column]
    for column in range(BLOCK):
        values[column] += floats(bias)[column]
    if gelu:
        for column in range(BLOCK):  # (1 + tanh(u)) / 2 = 1 / (1 + e^-2u)
            x = values[column]
            values[column] = x / (np.float32(1) + exp(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))
    if residual:
        for column in range(BLOCK):
            values[column] += floats(residual)[column]


def linear_kernel(dtype: str) -> Callable[[int, int, int, int], int]:
    product, input_bytes, is_scaled = tile_product(dtype), PANEL * ITEM_BYTES[dtype], dtype == "int8"

    def linear(job: int, first: int, last: int, _thread: int) -> int:
        buffers = longs(job)
        sizes, rows = ints(buffers[1]), ints(buffers[2])[0]
        x, w, bias, scale, residual, y = buffers[3], buffers[4], buffers[5], buffers[6], buffers[7], buffers[8]
        inputs, outputs, gelu, has_residual = sizes[1], sizes[2], sizes[3] != 0, sizes[4] != 0
        panel_bytes = inputs * input_bytes
        block_bytes = panel_bytes * (BLOCK // PANEL)
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        for block in range(first, last):
            column = block * BLOCK
            for row in range(rows):
                for index in range(BLOCK):
                    floats(y + 4 * (row * outputs + column))[index] = 0
            for start in range(0, inputs, DEPTH):
                depth, slab = min(DEPTH, inputs - start), w + block * block_bytes + start * input_bytes
                next_slab = slab + depth * input_bytes if start + depth < inputs else w + (block + 1) * block_bytes
                for tile in range(tiles):
                    # Tiles of even height, each fetching its share of the next slab while it computes.
                    row, end = rows * tile // tiles, rows * (tile + 1) // tiles
                    product(
                        end - row, x + 4 * (row * inputs + start), 4 * inputs, slab, panel_bytes, depth,
                        y + 4 * (row * outputs + column), 4 * outputs,
                        next_slab + depth * input_bytes * tile // tiles, (input_bytes + tiles - 1) // tiles,
                    )  # fmt: skip
            for row in range(rows):
                place = 4 * (row * outputs + column)
                scales = scale + 4 * column if is_scaled else 0
                _finish_row(y + place, scales, bias + 4 * column, residual + place if has_residual else 0, gelu)
        return 0

    return linear
