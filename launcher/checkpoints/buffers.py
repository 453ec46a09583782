"""Room for the bytes of a file."""

import numpy as np

from launcher.util.huge_pages import HUGE_PAGE_BYTES, huge_pages


def byte_buffer(size: int) -> np.ndarray:
    """An empty array of bytes. A large one goes back to the system when it is dropped, where malloc would keep it."""
    if size < HUGE_PAGE_BYTES:
        return np.empty(size, np.uint8)
    return np.frombuffer(huge_pages(size), np.uint8)
