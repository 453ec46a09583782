"""Cache entries of gigabytes, which are written as a stream and read through a mapping.

A file is its content, and then the CRC-32 of its key and that content. It is never changed, only replaced or deleted,
and neither of those disturbs a run that has it mapped.
"""

import contextlib
import errno
import fcntl
import math
import mmap
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from zlib_ng import zlib_ng

from launcher.errors import InputError, brief
from launcher.util.atomic_write import atomic_write, remove_unfinished
from launcher.util.cache import cache_folder, cache_root, entry_path, list_entries, make_room, mark_used
from launcher.util.huge_pages import HUGE_PAGE_BYTES, ask_for_huge_pages
from launcher.util.sizes import format_bytes

Bytes = bytes | memoryview

_CRC_BYTES = 4
_CHECKED_AT_ONCE = 64 << 20
_MOST_SPARED_BYTES = 10 * 10**9  # a tenth of a disk is left free, or this much if that is less
_MOST_WAITING_SECONDS = 600
_MADV_POPULATE_READ = 22  # since Linux 5.14. Python has no name for it.


class NotStored(Exception):
    """An entry could not be stored. The message is the reason."""


def gigabytes_setting(name: str, default: float) -> int:
    """The bytes that an environment variable gives in gigabytes."""
    text = os.environ.get(name) or str(default)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) * 1e9 < math.inf:
            return round(float(text) * 1e9)
    raise InputError(f"{name} is {brief(text)}. Set it to a number of gigabytes, 0 or more, or unset it.")


class LargeEntry:
    """One entry of a cache folder that holds at most `most_bytes`."""

    def __init__(self, folder_name: str, key: str, most_bytes: int) -> None:
        self.path = entry_path(cache_root() / folder_name, key)
        self._is_trusted = cache_folder(folder_name) is not None
        self._first_crc = zlib_ng.crc32(key.encode())
        self._most_bytes = most_bytes

    def map(self, stays_resident: bool) -> "MappedEntry | None":
        """The entry's checked content, or None if it is missing, damaged or another key's."""
        if not self._is_trusted:
            return None
        try:
            entry = MappedEntry(self.path, stays_resident)
            if not entry.is_intact(self._first_crc):
                return None
        except (OSError, ValueError):  # the latter for an empty file
            return None
        mark_used(self.path)
        return entry

    def write(self, parts: Iterable[Bytes], size: int) -> None:
        """Stores the parts, which have at most `size` bytes in all, or raises `NotStored`."""
        folder = self.path.parent
        if not self._is_trusted:
            raise NotStored("it is not a folder that you alone can write")
        try:
            with _sole_writer(folder):
                remove_unfinished(folder)  # of runs that were killed
                self._make_room(size + _CRC_BYTES)
                with atomic_write(self.path, overwrite=True) as temporary:
                    temporary.touch(0o600)
                    with temporary.open("wb") as file:
                        file.writelines(_in_huge_pages(self._with_crc(parts)))
        except OSError as error:
            raise NotStored(error.strerror or str(error)) from error

    def _make_room(self, size: int) -> None:
        """Evicts entries until this one fits both the bound and the disk. If it never would, it evicts none."""
        if size > self._most_bytes:
            raise NotStored(f"{format_bytes(size)} is over its bound of {format_bytes(self._most_bytes)}")
        folder = self.path.parent
        disk = shutil.disk_usage(folder)
        spared = min(disk.total // 10, _MOST_SPARED_BYTES)
        held = sum(status.st_size for status, _ in list_entries(folder))
        if size > held + disk.free - spared:
            raise NotStored(f"{format_bytes(size)} would leave its disk with under {format_bytes(spared)} free")
        self.path.unlink(missing_ok=True)
        make_room(folder, size, min(self._most_bytes, held + disk.free - spared))
        if size > shutil.disk_usage(folder).free - spared // 2:  # a deleted file keeps its space while it is mapped
            raise NotStored("running models hold the space on its disk")

    def _with_crc(self, parts: Iterable[Bytes]) -> Iterator[Bytes]:
        crc = self._first_crc
        for part in parts:
            crc = zlib_ng.crc32(part, crc)
            yield part
        yield crc.to_bytes(_CRC_BYTES, "little")


class MappedEntry:
    """A file's read-only mapping, which lasts as long as any view of `content`."""

    def __init__(self, path: Path, stays_resident: bool) -> None:
        # Where a file system has huge pages, Linux itself starts a mapping at a multiple of their size.
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        ask_for_huge_pages(self._mapping)
        self._stays_resident = stays_resident
        self.content = memoryview(self._mapping)[:-_CRC_BYTES]

    def is_intact(self, first_crc: int) -> bool:
        crc = first_crc
        for start in range(0, len(self.content), _CHECKED_AT_ONCE):
            part = self.content[start : start + _CHECKED_AT_ONCE]
            self._read_in(start, len(part))
            crc = zlib_ng.crc32(part, crc)
            self.release()
        return self._mapping[-_CRC_BYTES:] == crc.to_bytes(_CRC_BYTES, "little")

    def release(self) -> None:
        """Takes what has been read out of this process's memory, unless it is to stay. It can be read again."""
        if not self._stays_resident:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _read_in(self, start: int, length: int) -> None:
        """Maps pages in one call. A disk's error is raised here, where a page fault would kill the process."""
        if sys.platform == "linux":
            try:
                self._mapping.madvise(_MADV_POPULATE_READ, start, length)
            except OSError as error:
                if error.errno != errno.EINVAL:  # as from an older kernel
                    raise


@contextlib.contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Writers take turns, so that no two count on the same free space. The lock ends with its process."""
    deadline = time.monotonic() + _MOST_WAITING_SECONDS
    with (folder / "lock").open("ab") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise NotStored("another run is still writing there") from None
                time.sleep(0.05)
        yield


def _in_huge_pages(parts: Iterable[Bytes]) -> Iterator[bytearray]:
    """The same bytes, a huge page at a time: Linux caches a file in pages no larger than the writes that made it."""
    page = bytearray()
    for part in parts:
        rest = memoryview(part)
        while rest:
            room = HUGE_PAGE_BYTES - len(page)
            page += rest[:room]
            rest = rest[room:]
            if len(page) == HUGE_PAGE_BYTES:
                yield page
                page = bytearray()
    yield page
