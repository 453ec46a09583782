"""Causal attention that updates the cache in place and reads only the positions in view.

An item is one head of one run. For a slot and head, keys are the packed matrix [head_dim, length] and values
the packed matrix [length, head_dim], so both products use the linear layers' tile. Position p lies at p % length.
"""

import numpy as np

from launcher.model.kernels.cpu.source.primitives import clear, exp, floats, ints, longs, native
from launcher.model.kernels.cpu.source.tile import tile_product
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS
from launcher.storage import STORAGES

_product = tile_product(STORAGES["float32"])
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


def attend(job: int, first: int, last: int, thread: int) -> int:
    buffers = longs(job)
    sizes, scale, qkv = ints(buffers[1]), floats(buffers[2])[0], buffers[3]
    query_start_loc, slots, positions = ints(buffers[4]), ints(buffers[5]), ints(buffers[6])
    out, all_keys, all_values = floats(buffers[9]), buffers[10], buffers[11]
    heads, head_dim, padded_dim, length, window, scratch_width = (
        sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6],
    )  # fmt: skip
    width, stride = heads * head_dim, 4 * scratch_width
    mixed = buffers[12] + thread * TILE_ROWS * stride  # a scratch row: padded_dim outputs, a sum, the scores
    scores = mixed + 4 * (padded_dim + BLOCK)

    for item in range(first, last):
        head, run = item % heads, item // heads
        owner = slots[query_start_loc[run]] * heads + head
        keys, values = all_keys + 4 * owner * length * head_dim, all_values + 4 * owner * length * padded_dim
        for token in range(query_start_loc[run], query_start_loc[run + 1], TILE_ROWS):
            rows, position = min(TILE_ROWS, query_start_loc[run + 1] - token), positions[token]
            queries = qkv + 4 * (token * 3 * width + head * head_dim)
            for row in range(rows):
                place, new = (position + row) % length, floats(queries + 4 * row * 3 * width)
                key = floats(keys + 4 * (place // PANEL * head_dim * PANEL + place % PANEL))
                for feature in range(head_dim):
                    key[feature * PANEL] = new[width + feature]
                    floats(values)[(feature // PANEL * length + place) * PANEL + feature % PANEL] = new[
                        2 * width + feature
                    ]

            # Blocks start at multiples of BLOCK, so a query's sums do not depend on the tile it falls in.
            oldest, end = max(0, position - window + 1), position + rows
            base = oldest // BLOCK * BLOCK
            for row in range(rows):
                clear(mixed + row * stride, padded_dim + 2 * BLOCK + end - base)
            for start in range(base, end, BLOCK):
                block, following = keys + 4 * (start % length) * head_dim, (start + BLOCK) % length
                ahead = keys + 4 * following * head_dim if start + BLOCK < end else block
                _product(
                    rows, queries, 4 * 3 * width, block, head_dim * _INPUT_BYTES, head_dim,
                    scores + 4 * (start - base), stride, ahead, _INPUT_BYTES,
                )  # fmt: skip
            for row in range(rows):
                weights = scores + row * stride
                low, high = max(0, position + row - window + 1) - base, position + row + 1 - base
                floats(mixed + row * stride)[padded_dim] = _exponentiate(weights + 4 * low, high - low, scale)
                clear(weights, low)
                clear(weights + 4 * high, end - base - high)
            for column in range(0, padded_dim, BLOCK):
                for start in range(base, end, BLOCK):
                    low = max(start, oldest)
                    block = values + 4 * column * length + low % length * _INPUT_BYTES
                    _product(
                        rows, scores + 4 * (low - base), stride, block, length * _INPUT_BYTES,
                        min(start + BLOCK, end) - low, mixed + 4 * column, stride, block + 1024, _INPUT_BYTES,
                    )  # fmt: skip
            for row in range(rows):
                sums = floats(mixed + row * stride)
                total = sums[padded_dim]
                for feature in range(head_dim):
                    out[(token + row) * width + head * head_dim + feature] = sums[feature] / total
    return 0
