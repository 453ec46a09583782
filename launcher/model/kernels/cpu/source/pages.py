"""How keys and values lie in the cache.

For a page and head, keys are the packed matrix [head_dim, PAGE] and values the packed matrix [PAGE, padded_dim]. In the
integer cache each matrix is followed by PAGE float32 scales, one for each position. That has float32's range, which
float16 lacks, and keeps 16 bits of the large features that decide a score, of which bfloat16 would keep 8.
"""

from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE
from launcher.model.kernels.cpu.signatures import INTEGER_CACHE
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import ROUNDER, bits_of, float_of, floats, ints, shorts
from launcher.model.kernels.cpu.target import PANEL
from launcher.storage import Storage

_LARGEST_INTEGER = np.float32(32767)
_LEAST_SIZE = np.float32(1e-30)  # whose inverse, times the largest integer, is still finite


@native()
def head_at(pool: int, head_bytes: int, heads: int, table: int, head: int, position: int) -> int:
    """The address of a head's keys or values in the page that holds a position. `table` is the block table."""
    page: int = ints(table)[position // PAGE]
    return pool + (page * heads + head) * head_bytes


@native()
def _largest_size(address: int, count: int) -> np.float32:
    """The largest absolute value. Compared by its bits, NaN is the largest of all, and so reaches the scale."""
    bits = np.int32(0)
    for index in range(count):
        bits = max(bits, np.int32(ints(address)[index] & 0x7FFFFFFF))
    largest: np.float32 = float_of(bits)
    return largest


def vector_writer(storage: Storage) -> Any:
    """`f(source, count, target, stride, panel_stride, scale)` puts one key or value of `count` floats in a page.

    Features lie `stride` items apart, and each run of PANEL of them `panel_stride` items after the last.
    """

    @native()
    def write_floats(source: int, count: int, target: int, stride: int, panel_stride: int, _scale: int) -> None:
        for feature in range(count):
            floats(target)[feature // PANEL * panel_stride + feature % PANEL * stride] = floats(source)[feature]

    @native()
    def write_integers(source: int, count: int, target: int, stride: int, panel_stride: int, scale: int) -> None:
        largest = _largest_size(source, count)
        floats(scale)[0] = largest / _LARGEST_INTEGER
        factor = _LARGEST_INTEGER / max(largest, _LEAST_SIZE)
        for feature in range(count):
            rounded = bits_of(floats(source)[feature] * factor + ROUNDER)
            shorts(target)[feature // PANEL * panel_stride + feature % PANEL * stride] = rounded

    return write_integers if storage == INTEGER_CACHE else write_floats


@native()
def apply_scales(numbers: int, scales: int, low: int, high: int) -> None:
    """Multiplies a page's scores or weights by its scales, at the places from `low` to `high` that the page has."""
    first = max(low, 0)
    count = min(high, PAGE) - first
    scaled = floats(numbers + 4 * first)
    factors = floats(scales + 4 * first)
    for index in range(count):
        scaled[index] *= factors[index]
