"""Memory straight from the system."""

import contextlib
import mmap


def huge_pages(size: int) -> mmap.mmap:
    """Zeroed memory, in huge pages where there are such. It goes back to the system once nothing refers to it."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # macOS, or a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
