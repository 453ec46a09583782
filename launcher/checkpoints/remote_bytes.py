"""Downloads only those bytes of a remote file that are not in memory already."""

import threading
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from launcher.checkpoints.buffers import byte_buffer
from launcher.checkpoints.keeping import keep

_MOST_REQUEST_BYTES = 32 << 20  # which is all that a broken connection loses, and all that the client buffers
_MOST_HEADER_BYTES = 16 << 20

Range = tuple[int, int]


class RemoteBytes:
    """One version of a remote file. It keeps its headers, and knows its other ranges while someone uses them."""

    def __init__(self, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        self._headers: dict[Range, np.ndarray] = {}  # with the first bytes of tensors, which were read ahead
        self._header_bytes = 0
        self._in_use: WeakValueDictionary[Range, np.ndarray] = WeakValueDictionary()
        self._lock = threading.Lock()

    def read_header(self, start: int, stop: int) -> bytes:
        content = self._assembled(start, stop)
        with self._lock:
            if (start, stop) not in self._headers and self._header_bytes + len(content) <= _MOST_HEADER_BYTES:
                self._headers[start, stop] = content
                self._header_bytes += len(content)
        return content.tobytes()

    def read(self, start: int, stop: int) -> np.ndarray:
        content = self._part_in_use(start, stop)
        if content is None:
            content = self._assembled(start, stop)
            with self._lock:
                self._in_use[start, stop] = content
        keep(content)
        return content

    def _part_in_use(self, start: int, stop: int) -> np.ndarray | None:
        """A view of the range, or None unless one array has all of it."""
        with self._lock:
            for (first, end), content in self._in_use.items():
                if first <= start and stop <= end:
                    return content[start - first : stop - first]
        return None

    def _assembled(self, start: int, stop: int) -> np.ndarray:
        """A new array of the range, of which only the gaps between the known parts are downloaded."""
        content = byte_buffer(stop - start)
        position = start
        for (first, end), part in self._known_parts(start, stop):
            if position < first:
                self._download(position, content[position - start : first - start])
                position = first
            shared = part[position - first : min(end, stop) - first]
            content[position - start : position - start + len(shared)] = shared
            position += len(shared)
        self._download(position, content[position - start :])
        content.flags.writeable = False  # readers share it
        return content

    def _known_parts(self, start: int, stop: int) -> list[tuple[Range, np.ndarray]]:
        """The arrays that overlap a range, in order."""
        with self._lock:
            known = [*self._headers.items(), *self._in_use.items()]
        overlapping = [((first, end), part) for (first, end), part in known if first < stop and start < end]
        return sorted(overlapping, key=lambda each: each[0])

    def _download(self, start: int, target: np.ndarray) -> None:
        for offset in range(0, len(target), _MOST_REQUEST_BYTES):
            part = target[offset : offset + _MOST_REQUEST_BYTES]
            part[:] = np.frombuffer(self._read_range(start + offset, start + offset + len(part)), np.uint8)
