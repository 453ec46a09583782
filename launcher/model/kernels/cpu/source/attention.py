"""Causal attention that updates the cache in place and reads only the positions in view.

An item is one head of one sequence. Keys and values are packed matrices (`pages.py`), so both products use the linear
layers' tile. An integer key's scale multiplies its score, and a value's its weight.
"""

from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE
from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.layout import Product
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.pages import apply_scales, head_at, vector_writer
from launcher.model.kernels.cpu.source.primitives import Kernel, clear, exp, floats, ints
from launcher.model.kernels.cpu.source.tile import tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS
from launcher.storage import Storage

assert PAGE == BLOCK  # so one tile scores one page


@native("nnan", "nsz")
def _largest(address: int, count: int) -> np.float32:
    largest: np.float32 = floats(address)[0]
    for index in range(count):
        value = floats(address)[index]
        largest = value if value > largest else largest
    return largest


@native("reassoc")
def _total(address: int, count: int) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += floats(address)[index]
    return total


@native("contract")
def _exponentiate(address: int, count: int, scale: np.float32) -> np.float32:
    """Turns scores into unnormalised weights, and returns their sum."""
    scores, largest = floats(address), _largest(address, count)
    for index in range(count):
        scores[index] = exp((scores[index] - largest) * scale)
    total: np.float32 = _total(address, count)
    return total


def attention_kernel(storage: Storage) -> Kernel:
    read_job = job_reader(signatures.attend(storage))
    product = tile_product(Product(storage))
    write = vector_writer(storage)
    has_scales = storage == signatures.INTEGER_CACHE
    item_bytes = storage.bits // 8
    input_bytes = PANEL * item_bytes
    line_bytes = PAGE * item_bytes

    @native()
    def keys_at(args: Any, table: int, head: int, position: int) -> int:
        address: int = head_at(args.keys, args.key_lines * line_bytes, args.heads, table, head, position)
        return address

    @native()
    def values_at(args: Any, table: int, head: int, position: int) -> int:
        address: int = head_at(args.values, args.value_lines * line_bytes, args.heads, table, head, position)
        return address

    @native()
    def store(args: Any, table: int, head: int, query: int, position: int) -> None:
        """Puts one token's key and value, which follow its query in qkv, into the cache."""
        head_dim = args.head_dim
        part_bytes = 4 * args.heads * head_dim
        place = position % PAGE
        keys = keys_at(args, table, head, position)
        key = keys + place // PANEL * head_dim * input_bytes + place % PANEL * item_bytes
        key_scale = keys + head_dim * line_bytes + 4 * place
        write(query + part_bytes, head_dim, key, PANEL, PANEL * PANEL, key_scale)
        values = values_at(args, table, head, position)
        value_scale = values + args.padded_dim * line_bytes + 4 * place
        write(query + 2 * part_bytes, head_dim, values + place * input_bytes, 1, PAGE * PANEL, value_scale)

    @native()
    def attend_tile(args: Any, table: int, head: int, queries: int, rows: int, position: int, sums: int) -> None:
        """Leaves in each row of `sums` a query's weighted sum of values, and after it the sum of the weights."""
        head_dim, padded_dim = args.head_dim, args.padded_dim
        query_stride = 4 * 3 * args.heads * head_dim
        stride = 4 * args.scratch_width
        scores = sums + 4 * (padded_dim + BLOCK)
        oldest = max(0, position - args.window + 1)
        end = position + rows
        base = oldest // PAGE * PAGE  # so that a query's sums do not depend on the tile that it falls in
        for row in range(rows):
            clear(sums + row * stride, padded_dim + 2 * BLOCK + end - base)

        for start in range(base, end, PAGE):
            block = keys_at(args, table, head, start)
            ahead = keys_at(args, table, head, min(start + PAGE, end - 1))
            y = scores + 4 * (start - base)
            product(rows, queries, query_stride, block, head_dim * input_bytes, head_dim, y, stride, ahead, input_bytes)
            if has_scales:
                for row in range(rows):
                    apply_scales(y + row * stride, block + head_dim * line_bytes, oldest - start, end - start)

        for row in range(rows):
            weights = scores + row * stride
            low = max(0, position + row - args.window + 1) - base
            high = position + row + 1 - base
            total = _exponentiate(weights + 4 * low, high - low, floats(args.scale)[0])
            floats(sums + row * stride)[padded_dim] = total
            if has_scales:
                for offset in range(0, high, PAGE):
                    scales = values_at(args, table, head, base + offset) + padded_dim * line_bytes
                    apply_scales(weights + 4 * offset, scales, low - offset, high - offset)
            clear(weights, low)
            clear(weights + 4 * high, end - base - high)

        for column in range(0, padded_dim, BLOCK):
            for start in range(base, end, PAGE):
                low = max(start, oldest)
                depth = min(start + PAGE, end) - low
                block = values_at(args, table, head, start) + column * line_bytes + (low - start) * input_bytes
                ahead = values_at(args, table, head, min(start + PAGE, end - 1)) + column * line_bytes
                x = scores + 4 * (low - base)
                y = sums + 4 * column
                product(rows, x, stride, block, PAGE * input_bytes, depth, y, stride, ahead, input_bytes)

    def attend(job: int, first: int, last: int, thread: int) -> int:
        args = read_job(job)
        heads, head_dim = args.heads, args.head_dim
        query_start_loc = ints(args.query_start_loc)
        query_stride = 4 * 3 * heads * head_dim
        sums = args.scratch + 4 * thread * TILE_ROWS * args.scratch_width
        for item in range(first, last):
            sequence, head = item // heads, item % heads
            start, stop = query_start_loc[sequence], query_start_loc[sequence + 1]
            table = args.block_table + 4 * sequence * args.pages_per_seq
            for token in range(start, stop, TILE_ROWS):
                rows = min(TILE_ROWS, stop - token)
                position = ints(args.positions)[token]
                queries = args.qkv + token * query_stride + 4 * head * head_dim
                for row in range(rows):
                    store(args, table, head, queries + row * query_stride, position + row)
                attend_tile(args, table, head, queries, rows, position, sums)
                for row in range(rows):
                    own = floats(sums + 4 * row * args.scratch_width)
                    total = own[args.padded_dim]
                    out = floats(args.out + 4 * ((token + row) * heads + head) * head_dim)
                    for feature in range(head_dim):
                        out[feature] = own[feature] / total
        return 0

    return attend
