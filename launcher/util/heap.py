"""The C library's heap."""

import ctypes


def trim_heap() -> None:
    """Gives freed memory back to the system. glibc keeps all that lies below a block that is still in use."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        malloc_trim(ctypes.c_size_t(0))
