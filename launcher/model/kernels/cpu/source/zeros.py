"""Clears a new array, in huge pages: XLA's own zeros take a page fault for every 4 KiB. An item is one row."""

import mmap

from numba import types

from launcher.model.kernels.cpu.source.primitives import clear, ints, longs

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_ADVICE, _PAGE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL), mmap.PAGESIZE  # macOS has none


def zeros(job: int, first: int, last: int, _thread: int) -> int:
    buffers = longs(job)
    rows, width, start = ints(buffers[0])[0], ints(buffers[1])[1], buffers[2]
    _madvise(start - start % _PAGE, 4 * rows * width, _ADVICE)
    clear(start + 4 * first * width, (last - first) * width)
    return 0
