"""The checksums that files keep over their tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.pinned import PinnedFile
from launcher.errors import InputError

_BLOCK_BYTES = 64 << 20

Parts = dict[tuple[int, int], int]  # the CRC of each range that was read


@dataclass(eq=False)
class Checksum:
    """A CRC over a range of a file. Tensors that are views of one storage share it."""

    name: str  # of what it covers
    start: int
    stop: int
    expected: int
    extend: Callable[[int, Any], int]  # from the CRC so far and more bytes
    combine: Callable[[int, int, int], int] | None = None  # from the CRC so far, and that of more bytes and their count
    initial: int = 0  # the CRC of what came before `start`
    is_verified: bool = False
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)  # or each thread would read the rest

    def after(self, header: bytes) -> "Checksum":
        """The checksum of the rest of the range, once its first bytes are known. It saves reading them again."""
        return replace(self, start=self.start + len(header), initial=self.extend(self.initial, header))

    def verify(self, file: PinnedFile, start: int, content: np.ndarray) -> None:
        """Checks the range, of which `content` is the part at `start`. The rest is read here, a block at a time."""
        with self._lock:
            if self.is_verified:
                return
            crc = self._extended_by_range(self.initial, file, self.start, start)
            crc = self.extend(crc, content)
            self._finish(crc, file, start + len(content))

    def verify_or_defer(self, file: PinnedFile, start: int, content: np.ndarray) -> None:
        """As `verify`, but under `checks_deferred` a mere part is only noted."""
        deferred = _DEFERRED.get()
        is_whole = len(content) == self.stop - self.start
        if deferred is None or is_whole or self.combine is None:
            self.verify(file, start, content)
        elif not self.is_verified:
            parts = deferred.setdefault((self, file), {})
            parts[start, start + len(content)] = self.extend(0, content)

    def verify_parts(self, file: PinnedFile, parts: Parts) -> None:
        """Checks the range from the CRCs of some parts. Only what lies between them is read."""
        assert self.combine is not None
        crc = self.initial
        position = self.start
        for (start, stop), own in sorted(parts.items()):
            if start >= position:  # views may overlap
                crc = self._extended_by_range(crc, file, position, start)
                crc = self.combine(crc, own, stop - start)
                position = stop
        self._finish(crc, file, position)

    def _finish(self, crc: int, file: PinnedFile, position: int) -> None:
        if self._extended_by_range(crc, file, position, self.stop) != self.expected:
            raise InputError(f"{self.name} in {file} fails its checksum: it is damaged. Copy or download it again.")
        self.is_verified = True

    def _extended_by_range(self, crc: int, file: PinnedFile, start: int, stop: int) -> int:
        for block in range(start, stop, _BLOCK_BYTES):
            with keeping_reads():  # by a list of its own, which ends with the block
                crc = self.extend(crc, file.read(block, min(block + _BLOCK_BYTES, stop)))
        return crc


_DEFERRED: ContextVar[dict[tuple[Checksum, PinnedFile], Parts] | None] = ContextVar("deferred", default=None)


@contextlib.contextmanager
def checks_deferred() -> Iterator[None]:
    """For work that reads every tensor: a checksum over several is verified at its end, from their own bytes.

    DeepSpeed saves a whole model as views of one storage, which would otherwise be read twice. Other threads take part
    if they run in a copy of this context.
    """
    deferred: dict[tuple[Checksum, PinnedFile], Parts] = {}
    token = _DEFERRED.set(deferred)
    try:
        yield
    finally:
        _DEFERRED.reset(token)
    for (checksum, file), parts in deferred.items():
        checksum.verify_parts(file, parts)
