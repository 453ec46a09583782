"""Leaves a new array unwritten, so that it takes memory only as it is used, and then in huge pages. It has one item."""

import mmap

from numba import types

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)  # macOS has none
_PAGE_BYTES = mmap.PAGESIZE
_read_job = job_reader(signatures.allocate(signatures.FLOAT_CACHE))


def allocate(job: int, _first: int, _last: int, _thread: int) -> int:
    args = _read_job(job)
    _madvise(args.y - args.y % _PAGE_BYTES, args.item_bytes * args.rows * args.width, _ADVICE)
    return 0
