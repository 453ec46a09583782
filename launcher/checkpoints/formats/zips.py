"""Zip files whose members are stored uncompressed, and so can be mapped."""

import struct
import zipfile
from typing import IO

from launcher.errors import InputError


def member_extent(file: object, opened: IO[bytes], member: zipfile.ZipInfo) -> tuple[int, int]:
    """Its offset and length."""
    if member.compress_type != zipfile.ZIP_STORED:
        raise InputError(f"{file} is a compressed archive, not the weights themselves. Unpack it first.")
    opened.seek(member.header_offset + 26)
    name_and_extra = sum(struct.unpack("<HH", opened.read(4)))
    return opened.tell() + name_and_extra, member.file_size
