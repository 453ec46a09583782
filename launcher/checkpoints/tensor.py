"""A tensor whose header is known and whose bytes are not yet read."""

import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from launcher.errors import InputError


@dataclass(frozen=True)
class Tensor:
    file: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], read=lambda: self.read().T)

    def columns(self, start: int, stop: int) -> "Tensor":
        return replace(self, shape=(*self.shape[:-1], stop - start), read=lambda: self.read()[..., start:stop])


def mapped_tensor(
    file: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> Tensor:
    """Reading maps the file, without a copy; the pages leave our memory with the array."""

    def read() -> np.ndarray:
        if not math.prod(shape):
            return np.empty(shape, dtype)
        try:
            with file.open("rb") as opened:
                content = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
            return np.ndarray(shape, dtype, content, offset, strides)
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"{file} changed or became unreadable while loading: {error}.") from None

    return Tensor(file, shape, dtype, read)
