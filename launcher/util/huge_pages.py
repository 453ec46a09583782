"""Memory straight from the system."""

import contextlib
import mmap

HUGE_PAGE_BYTES = 2 << 20


def huge_pages(size: int) -> mmap.mmap:
    """Zeroed memory, in huge pages where there are such. It goes back to the system once nothing refers to it."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    ask_for_huge_pages(memory)
    return memory


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # macOS, or a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
