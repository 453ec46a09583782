"""Zip files whose members are stored uncompressed, and so can be mapped."""

import struct
import zipfile
from typing import IO

from launcher.checkpoints.formats.damage import require
from launcher.errors import InputError

_MOST_DIRECTORY_BYTES = 16 << 20


class _Bounded:
    """`zipfile` reads its directory in one go, at whatever length the file claims."""

    def __init__(self, opened: IO[bytes]) -> None:
        self._opened, self.seek, self.tell = opened, opened.seek, opened.tell

    def read(self, size: int = -1) -> bytes:
        require(size <= _MOST_DIRECTORY_BYTES, f"its directory is over {_MOST_DIRECTORY_BYTES:,} bytes")
        return self._opened.read(size)


def members_of(opened: IO[bytes]) -> list[zipfile.ZipInfo]:
    return zipfile.ZipFile(_Bounded(opened)).infolist()


def member_extent(file: object, opened: IO[bytes], member: zipfile.ZipInfo) -> tuple[int, int]:
    """Its offset and length."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{file} is a compressed archive, not the weights themselves. Unpack it first.")
    opened.seek(member.header_offset + 26)
    name_and_extra = sum(struct.unpack("<HH", opened.read(4)))
    return opened.tell() + name_and_extra, member.file_size
