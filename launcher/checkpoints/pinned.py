"""Files held to the version that a run first saw, so that it never mixes two saves."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from launcher.checkpoints.remote import AnyPath
from launcher.errors import InputError
from launcher.util.huge_pages import huge_pages

_HUGE_PAGE_BYTES = 2 << 20


class FileChanged(InputError):
    def __init__(self, path: AnyPath) -> None:
        super().__init__(
            f"{path} changed while it was being read, as when a trainer saves over it. Run again once the save has "
            "ended, or use a copy."
        )


class PinnedFile:
    """A file whose every read is followed by a look at its version, and fails if that is no longer the first one.

    Bytes are copied, not mapped: a mapping would change after that look, and kills the process if the file shrinks.
    """

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.version = _version(path)
        self.size: int = self.version[0]

    def __str__(self) -> str:
        return str(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file for its headers. The check after the first `read` covers them too."""
        with self._change_explained(), self.path.open("rb") as opened:
            yield opened

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._change_explained():
            if isinstance(self.path, Path):
                content = _read_local(self.path, start, stop)
            else:
                content = np.frombuffer(self.path.read_range(start, stop), np.uint8)
        self.require_unchanged()
        return content

    def require_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if _version(self.path) == self.version:
                return
        raise FileChanged(self.path)

    @contextlib.contextmanager
    def _change_explained(self) -> Iterator[None]:
        """Reports a failure as a change, if there was one: a file that changes looks cut or damaged."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise


class PinnedFiles(dict[AnyPath, PinnedFile]):
    """The files of one checkpoint. Each is pinned when it is first asked for."""

    def __missing__(self, path: AnyPath) -> PinnedFile:
        self[path] = PinnedFile(path)
        return self[path]


def _version(path: AnyPath) -> tuple[int, str]:
    """The file's size, and a mark that any other content would change."""
    if not isinstance(path, Path):
        return path.version()
    status = path.stat()
    # A writer can set the time of modification back, but not the time of change.
    return status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_local(path: Path, start: int, stop: int) -> np.ndarray:
    content = _buffer(stop - start)
    with path.open("rb") as opened:
        opened.seek(start)
        if opened.readinto(content.data) < len(content):
            raise InputError(f"{path} is cut short: it ends before its tensors do. Copy or download it again.")
    content.flags.writeable = False  # readers share it
    return content


def _buffer(size: int) -> np.ndarray:
    """Room for bytes. A large buffer goes back to the system with its array, where malloc would keep it."""
    if size < _HUGE_PAGE_BYTES:
        return np.empty(size, np.uint8)
    return np.frombuffer(huge_pages(size), np.uint8)
