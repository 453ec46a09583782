"""All of a step's rows times one slab: up to DEPTH inputs of one block of a packed matrix."""

from typing import Any

from launcher.model.kernels.cpu.layout import Product, panel_bytes, step_inputs
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import ints
from launcher.model.kernels.cpu.source.tile import tile_product
from launcher.model.kernels.cpu.source.widen import slab_widener
from launcher.model.kernels.cpu.target import BLOCK, DEPTH, PANEL, TILE_ROWS
from launcher.storage import STORAGES

SUMS_STRIDE = 4 * BLOCK  # bytes from one row's sums to the next's. Second terms' follow those of all the first.
_ROWS_WORTH_WIDENING = 96


def _slab_multiplier(product: Product) -> Any:
    """`f(rows, x, x_stride, slab, panel_stride, depth, y, y_stride, next_slab)` adds x @ slab to y, for any rows."""
    multiply = tile_product(product)
    per_step = step_inputs(product.weights)
    slab_bytes = panel_bytes(product.weights, DEPTH)

    @native()
    def multiply_slab(
        rows: int,
        x: int,
        x_stride: int,
        slab: int,
        panel_stride: int,
        depth: int,
        y: int,
        y_stride: int,
        next_slab: int,
    ) -> None:
        # The tiles are of even height, and each prefetches its part of the next slab while it computes.
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        prefetch_bytes = depth * slab_bytes // DEPTH // max(1, tiles)
        prefetch_stride = (prefetch_bytes * per_step + depth - 1) // depth
        for tile in range(tiles):
            row = rows * tile // tiles
            height = rows * (tile + 1) // tiles - row
            own_x = x + row * x_stride
            own_y = y + row * y_stride
            ahead = next_slab + prefetch_bytes * tile
            multiply(height, own_x, x_stride, slab, panel_stride, depth, own_y, y_stride, ahead, prefetch_stride)

    return multiply_slab


def slab_adder(product: Product) -> Any:
    """`f(args, thread, x_offset, slab, panel_stride, depth, sums, next_slab)` adds every row's product with a slab."""
    multiply = _slab_multiplier(product)
    multiply_floats = _slab_multiplier(Product(STORAGES["float32"]))
    widen = slab_widener(product.weights)
    # Numba drops the branches that these rule out, whose buffers the job lacks.
    is_narrow = product.is_narrow
    widens_slabs = product.widens_slabs

    @native()
    def add_floats(
        args: Any, thread: int, x_offset: int, slab: int, panel_stride: int, depth: int, sums: int, next_slab: int
    ) -> None:
        rows = ints(args.num_tokens)[0]
        x = (args.narrowed if is_narrow else args.x) + x_offset
        x_stride = 4 * args.words
        if widens_slabs:  # noqa: SIM102 - Numba drops only a branch on the constant alone
            if rows >= _ROWS_WORTH_WIDENING:
                widened = args.widened + 4 * thread * DEPTH * BLOCK
                widen(slab, panel_stride, depth, widened)
                multiply_floats(rows, x, x_stride, widened, 4 * PANEL * depth, depth, sums, SUMS_STRIDE, widened)
                return
        multiply(rows, x, x_stride, slab, panel_stride, depth, sums, SUMS_STRIDE, next_slab)

    @native()
    def add_integers(
        args: Any, _thread: int, x_offset: int, slab: int, panel_stride: int, depth: int, sums: int, next_slab: int
    ) -> None:
        rows = ints(args.num_tokens)[0]
        is_wide = ints(args.is_wide)
        x = args.narrowed + x_offset
        x_stride = 4 * args.words
        if rows == 1 and is_wide[0]:  # both terms share a tile, so that the weights stream on meanwhile
            multiply(2, x, args.rows * x_stride, slab, panel_stride, depth, sums, args.rows * SUMS_STRIDE, next_slab)
            return
        multiply(rows, x, x_stride, slab, panel_stride, depth, sums, SUMS_STRIDE, next_slab)
        first = 0
        for row in range(rows + 1):  # the second terms of each run of wide rows
            if row < rows and is_wide[row]:
                continue
            if row > first:
                seconds = x + (args.rows + first) * x_stride
                y = sums + (args.rows + first) * SUMS_STRIDE
                multiply(row - first, seconds, x_stride, slab, panel_stride, depth, y, SUMS_STRIDE, slab)
            first = row + 1

    return add_integers if product.weights.group else add_floats
