"""The processor that kernels are compiled for, and the memory layout that follows from it."""

import os

from launcher.model.kernels.cpu import llvm

# Numba's own two settings choose another processor, for example one without AVX-512.
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.HOST_CPU_NAME
_DEFAULT_FEATURES = "" if "NUMBA_CPU_NAME" in os.environ else llvm.HOST_CPU_FEATURES
CPU_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", _DEFAULT_FEATURES)
IS_X86 = llvm.TRIPLE.startswith("x86_64")
CONVERTS_FLOAT16 = not IS_X86 or "+f16c" in CPU_FEATURES

# Floats in a vector. NEON takes two of its 32 registers for each, which gives it AVX2's 16 vectors.
LANES = 16 if "+avx512f" in CPU_FEATURES else 8
# Columns that lie together in a packed matrix: see `layout.py`.
PANEL = 2 * LANES
# A tile is the piece of a product that one call makes: up to TILE_ROWS by BLOCK.
TILE_ROWS = 6
BLOCK = 64
# Inputs summed in one go. That slab of weights stays in cache for every row, and short sums round less.
DEPTH = 384


def has_feature(name: str) -> bool:
    return name in CPU_FEATURES.split(",")


def multiplies_bfloat16() -> bool:
    """Whether that is faster than float32, as on AMD's processors, which alone have SSE4a. On Intel's it is slower."""
    return LANES == 16 and has_feature("+avx512bf16") and has_feature("+sse4a")
