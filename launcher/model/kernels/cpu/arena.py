"""Memory for weights, in huge pages, which JAX takes without a copy."""

import math
import threading

import numpy as np

from launcher.util.huge_pages import huge_pages
from launcher.util.sizes import round_up

_SLAB_BYTES = 256 << 20  # address space: only what is written takes memory
_ALIGNMENT = 128  # JAX copies an array that is not aligned to 64


class Arena:
    """Hands out zeroed arrays from slabs, each of which is freed with its last array."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._free):
                self._free = np.frombuffer(huge_pages(max(size, _SLAB_BYTES)), np.uint8)
            taken = self._free[:size]
            self._free = self._free[round_up(size, _ALIGNMENT) :]
        return taken.view(dtype).reshape(shape)
