"""The processor that kernels are compiled for, and the memory layout that follows from it."""

import os

from launcher.model.kernels.cpu import llvm
from launcher.storage import Storage

# Numba's own two settings choose another processor, for example one without AVX-512.
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.HOST_CPU_NAME
_DEFAULT_FEATURES = "" if "NUMBA_CPU_NAME" in os.environ else llvm.HOST_CPU_FEATURES
CPU_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", _DEFAULT_FEATURES)
IS_X86 = llvm.TRIPLE.startswith("x86_64")
CONVERTS_FLOAT16 = not IS_X86 or "+f16c" in CPU_FEATURES

# Floats in a vector. NEON takes two of its 32 registers for each, which gives it AVX2's 16 vectors.
LANES = 16 if "+avx512f" in CPU_FEATURES else 8
# A packed [inputs, outputs] matrix is [outputs / PANEL, inputs, PANEL], so each panel streams from memory.
PANEL = 2 * LANES
# A tile is the piece of a product that one call makes: up to TILE_ROWS by BLOCK.
TILE_ROWS = 6
BLOCK = 64


def panel_bytes(storage: Storage, inputs: int) -> int:
    """The size of one panel of a matrix. One of integers has, for each group, its words and then PANEL scales."""
    return int(PANEL * inputs * storage.bytes_per_weight)
