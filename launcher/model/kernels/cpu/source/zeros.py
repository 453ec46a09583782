"""Clears a new array, in huge pages: XLA's own zeros take a page fault for every 4 KiB. An item is one row."""

import mmap

from numba import types

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.primitives import clear

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)  # macOS has none
_PAGE = mmap.PAGESIZE
_read_job = job_reader(signatures.ZEROS)


def zeros(job: int, first: int, last: int, _thread: int) -> int:
    args = _read_job(job)
    _madvise(args.y - args.y % _PAGE, 4 * args.rows * args.width, _ADVICE)
    clear(args.y + 4 * first * args.width, (last - first) * args.width)
    return 0
