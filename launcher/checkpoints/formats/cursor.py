"""Reads a binary header field by field."""

import struct
from typing import IO, Any

from launcher.checkpoints.formats.damage import require

_MOST_HEADER_BYTES = 64 << 20  # it holds a vocabulary


class Cursor:
    """A place in a file. It reads no more than a header may take, whatever lengths the file claims."""

    def __init__(self, opened: IO[bytes], size: int) -> None:
        self._opened = opened
        self._size = size
        self._bytes_read = 0
        self.position = opened.tell()

    @property
    def is_at_end(self) -> bool:
        return self.position == self._size

    def read(self, count: int) -> bytes:
        self._bytes_read += count
        require(count >= 0, "a length is negative")
        require(self._bytes_read <= _MOST_HEADER_BYTES, f"its header is over {_MOST_HEADER_BYTES:,} bytes")
        require(self.position + count <= self._size, "it ends inside its header")
        self.position += count
        return self._opened.read(count)

    def peek(self, count: int) -> bytes:
        content = self._opened.read(count)
        self._opened.seek(self.position)
        return content

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        """Little-endian numbers of the type that `struct` calls `code`."""
        content = self.read(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", content)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def skip(self, count: int) -> None:
        require(self.position + count <= self._size, "it ends before its tensors do")
        self.position += count
        self._opened.seek(self.position)
