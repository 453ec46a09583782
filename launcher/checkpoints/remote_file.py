"""A remote file that is open for reading."""

import io
from collections.abc import Callable
from typing import IO, Any, cast

# Most headers are small and lie far apart. One that goes on, as a vocabulary does, is read in ever larger blocks.
_LEAST_BLOCK_BYTES = 512
_MOST_BLOCK_BYTES = 1 << 20


class RemoteFile(io.RawIOBase):
    """Seeking and reading ahead, over a function that gives a range of bytes."""

    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._read_range = read_range
        self._position = 0
        self._block = b""
        self._block_start = 0

    @classmethod
    def opened(cls, size: int, read_range: Callable[[int, int], bytes]) -> IO[bytes]:
        return cast(IO[bytes], cls(size, read_range))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("a place lies before the file's start")  # as a local file does, which zipfile expects
        self._position = origin + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._size if size < 0 else min(self._size, start + size)
        if start >= stop:
            return b""
        if start < self._block_start or stop > self._block_start + len(self._block):
            self._read_block(start, stop)
        self._position = stop
        return self._block[start - self._block_start : stop - self._block_start]

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        content = self.read(len(target))
        target[: len(content)] = content
        return len(content)

    def _read_block(self, start: int, stop: int) -> None:
        """Makes the block one that holds this range."""
        goes_on = 0 <= start - self._block_start <= len(self._block)
        at_hand = self._block[start - self._block_start :] if goes_on else b""
        ahead = min(2 * len(self._block), _MOST_BLOCK_BYTES) if goes_on else 0
        end = min(self._size, max(stop, start + ahead, start + _LEAST_BLOCK_BYTES))
        self._block = at_hand + self._read_range(start + len(at_hand), end)
        self._block_start = start
