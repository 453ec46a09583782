"""Zip files whose members are stored uncompressed, and so can be read in parts."""

import struct
import zipfile
from dataclasses import dataclass
from typing import IO, Any

from zlib_ng import zlib_ng

from launcher.checkpoints.checksum import Checksum
from launcher.checkpoints.formats.damage import require
from launcher.errors import InputError

_MOST_DIRECTORY_BYTES = 16 << 20


@dataclass(frozen=True)
class Member:
    start: int
    length: int
    checksum: Checksum | None = None


class _Bounded:
    """A file with a limit on each read: `zipfile` reads its directory in one go, at whatever length is claimed."""

    def __init__(self, opened: IO[bytes]) -> None:
        self._opened = opened
        self.seek = opened.seek
        self.tell = opened.tell

    def read(self, size: int = -1) -> bytes:
        require(size <= _MOST_DIRECTORY_BYTES, f"its directory is over {_MOST_DIRECTORY_BYTES:,} bytes")
        return self._opened.read(size)


def entries_of(opened: IO[bytes]) -> list[zipfile.ZipInfo]:
    return zipfile.ZipFile(_Bounded(opened)).infolist()


def locate_member(file: object, opened: IO[bytes], entry: zipfile.ZipInfo) -> Member:
    if entry.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{file} is a compressed archive, not the weights themselves. Unpack it first.")
    opened.seek(entry.header_offset + 26)
    name_and_extra = sum(struct.unpack("<HH", opened.read(4)))
    start = opened.tell() + name_and_extra
    if entry.CRC == 0:  # what torch writes when it is told to compute none
        return Member(start, entry.file_size)
    checksum = Checksum(entry.filename, start, start + entry.file_size, entry.CRC, _extend_crc32, zlib_ng.crc32_combine)
    return Member(start, entry.file_size, checksum)


def _extend_crc32(crc: int, content: Any) -> int:
    """CRC-32 by zlib-ng, which uses carry-less multiplication and is over five times as fast as zlib."""
    return zlib_ng.crc32(content, crc)
