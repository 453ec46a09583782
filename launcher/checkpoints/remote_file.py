"""A remote file that is open for reading."""

from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

_READ_AHEAD_BYTES = 1 << 14  # headers are small and lie far apart


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's seeking and buffering, over our own requests."""

    def __init__(self, fs: Any, url: str, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        super().__init__(fs, url, block_size=_READ_AHEAD_BYTES, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._read_range(start, min(end, self.size))

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(super().seek(offset, whence))
        except ValueError as error:  # zipfile expects what a local file raises for a place before the start
            raise OSError(str(error)) from error
