"""The machine's memory bandwidth and peak float32 rate, measured with none of the engine's kernels."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from launcher.devices.cpu import usable_cores
from launcher.model.kernels.cpu.target import LANES
from launcher.spec import ModelSpec

CHAINS = 12  # independent multiply-adds, enough to hide their latency


@numba.njit(nogil=True)
def read_one_stream(words: np.ndarray) -> int:
    total = 0
    for index in range(len(words)):
        total ^= words[index]
    return total


@numba.njit(nogil=True)
def read_four_streams(words: np.ndarray) -> int:
    total = 0
    first, second, third, fourth = words.reshape(4, -1)
    for index in range(len(first)):
        total ^= first[index] ^ second[index] ^ third[index] ^ fourth[index]
    return total


@intrinsic
def _multiply_adds(_context: Any, _steps: Any) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), LANES)
        fused = cgutils.get_or_insert_function(
            b.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )
        starts = [vector([float(chain * LANES + lane + 5) for lane in range(LANES)]) for chain in range(CHAINS)]
        chains = [cgutils.alloca_once_value(b, start) for start in starts]
        with cgutils.for_range(b, args[0]):
            for chain in chains:
                b.store(b.call(fused, [b.load(chain), vector([0.75] * LANES), vector([0.75] * LANES)]), chain)
        total = ir.FloatType()(0)
        for chain in chains:
            for lane in range(LANES):
                total = b.fadd(total, b.extract_element(b.load(chain), ir.IntType(32)(lane)))
        return total

    return numba.float32(numba.int64), emit


@numba.njit(nogil=True)
def multiply_adds(steps: int) -> float:
    return _multiply_adds(steps)


def seconds_on_every_core(work: Callable[[Any], object], shares: list[Any]) -> float:
    with ThreadPoolExecutor(len(shares)) as pool:
        started = time.perf_counter()
        list(pool.map(work, shares))
        return time.perf_counter() - started


def prefill_flops(spec: ModelSpec, tokens: int) -> int:
    """The arithmetic of a prompt's products. Past the last layer's attention, only the last row is computed."""
    qkv = 3 * spec.width**2
    after_attention = spec.width**2 + 2 * spec.width * spec.mlp_width
    products = spec.layers * tokens * qkv
    products += ((spec.layers - 1) * tokens + 1) * after_attention
    products += spec.width * spec.vocab_size
    for window in spec.windows:
        in_view = sum(min(count, window or count) for count in range(1, tokens + 1))
        products += 2 * spec.width * in_view  # the scores, and the sum of the values
    return 2 * products


class Limits:
    def __init__(self) -> None:
        self._cores = usable_cores()
        self._shares = [np.ones((1 << 28) // self._cores // 4 * 4, np.int64) for _ in range(self._cores)]  # 2 GiB

    def bandwidth(self) -> float:
        """The bytes read in a second just now, by the better of two ways to read."""
        reads = (read_one_stream, read_four_streams)
        seconds = min(median(seconds_on_every_core(read, self._shares) for _ in range(5)) for read in reads)
        return sum(share.nbytes for share in self._shares) / seconds

    def flops(self) -> float:
        steps = 50_000_000
        seconds = min(seconds_on_every_core(multiply_adds, [steps] * self._cores) for _ in range(10))
        return 2 * LANES * CHAINS * steps * self._cores / seconds
