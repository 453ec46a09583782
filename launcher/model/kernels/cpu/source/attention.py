"""Causal attention that updates the cache in place and reads only the positions in view.

An item is one head of one sequence. For a page and head, keys are the packed matrix [head_dim, PAGE] and values the
packed matrix [PAGE, head_dim], so both products use the linear layers' tile.
"""

from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE
from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import clear, exp, floats, ints
from launcher.model.kernels.cpu.source.tile import tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS
from launcher.storage import STORAGES

_product = tile_product(STORAGES["float32"])
assert PAGE == BLOCK  # so one tile scores one page
_read_job = job_reader(signatures.ATTEND)
_INPUT_BYTES = 4 * PANEL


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


@native()
def _keys_at(args: Any, table: int, head: int, position: int) -> int:
    """The address of a head's keys in the page that holds a position. `table` is the sequence's block table."""
    page = ints(table)[position // PAGE]
    address: int = args.keys + 4 * (page * args.heads + head) * PAGE * args.head_dim
    return address


@native()
def _values_at(args: Any, table: int, head: int, position: int) -> int:
    page = ints(table)[position // PAGE]
    address: int = args.values + 4 * (page * args.heads + head) * PAGE * args.padded_dim
    return address


@native()
def _store(args: Any, table: int, head: int, query: int, position: int) -> None:
    """Puts one token's key and value, which follow its query in qkv, into the cache."""
    width = args.heads * args.head_dim
    place = position % PAGE
    new = floats(query)
    key = floats(_keys_at(args, table, head, position) + 4 * (place // PANEL * args.head_dim * PANEL + place % PANEL))
    value = floats(_values_at(args, table, head, position) + place * _INPUT_BYTES)
    for feature in range(args.head_dim):
        key[feature * PANEL] = new[width + feature]
        value[feature // PANEL * PAGE * PANEL + feature % PANEL] = new[2 * width + feature]


@native()
def _attend_tile(args: Any, table: int, head: int, queries: int, rows: int, position: int, sums: int) -> None:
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
        block = _keys_at(args, table, head, start)
        ahead = _keys_at(args, table, head, min(start + PAGE, end - 1))
        y = scores + 4 * (start - base)
        _product(rows, queries, query_stride, block, head_dim * _INPUT_BYTES, head_dim, y, stride, ahead, _INPUT_BYTES)

    for row in range(rows):
        weights = scores + row * stride
        low = max(0, position + row - args.window + 1) - base
        high = position + row + 1 - base
        floats(sums + row * stride)[padded_dim] = _exponentiate(weights + 4 * low, high - low, floats(args.scale)[0])
        clear(weights, low)
        clear(weights + 4 * high, end - base - high)

    for column in range(0, padded_dim, BLOCK):
        for start in range(base, end, PAGE):
            low = max(start, oldest)
            depth = min(start + PAGE, end) - low
            block = _values_at(args, table, head, start) + 4 * column * PAGE + (low - start) * _INPUT_BYTES
            ahead = _values_at(args, table, head, min(start + PAGE, end - 1)) + 4 * column * PAGE
            x = scores + 4 * (low - base)
            y = sums + 4 * column
            _product(rows, x, stride, block, PAGE * _INPUT_BYTES, depth, y, stride, ahead, _INPUT_BYTES)


def attend(job: int, first: int, last: int, thread: int) -> int:
    args = _read_job(job)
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
                _store(args, table, head, queries + row * query_stride, position + row)
            _attend_tile(args, table, head, queries, rows, position, sums)
            for row in range(rows):
                own = floats(sums + 4 * row * args.scratch_width)
                total = own[args.padded_dim]
                out = floats(args.out + 4 * ((token + row) * heads + head) * head_dim)
                for feature in range(head_dim):
                    out[feature] = own[feature] / total
    return 0
