"""Files held to the version that a run first saw, so that it never mixes two saves."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from launcher.checkpoints.buffers import byte_buffer
from launcher.checkpoints.remote import AnyPath, is_strong_tag
from launcher.checkpoints.remote_bytes import RemoteBytes
from launcher.checkpoints.remote_file import RemoteFile
from launcher.errors import InputError

T = TypeVar("T")
_COARSEST_TICK_SECONDS = 2  # FAT's
_EARLIEST_REAL_TIME = 10**9  # in 2001. Reproducible images date all their files 1970 or 1980.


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
        self.parsed: dict[object, Any] = {}  # by the function that parsed it
        self._content = path if isinstance(path, Path) else RemoteBytes(path.read_range)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.path, Path)

    def has_strong_version(self) -> bool:
        """Whether any other content, however much later, would have another version."""
        if not isinstance(self.path, Path):
            return is_strong_tag(self.version[1])
        with self._change_explained():
            changed = self.path.stat().st_ctime
        may_change_in_this_tick = changed.is_integer() and time.time() < changed + _COARSEST_TICK_SECONDS
        return changed > _EARLIEST_REAL_TIME and not may_change_in_this_tick

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file for its headers. The check after the first `read` covers them too."""
        with self._change_explained(), self._opened() as opened:
            yield opened

    def _opened(self) -> IO[bytes]:
        if isinstance(self._content, Path):
            return self._content.open("rb")
        return RemoteFile.opened(self.size, self._content.read_header)

    def read(self, start: int, stop: int) -> np.ndarray:
        with self._change_explained():
            if isinstance(self._content, Path):
                content = _read_local(self._content, start, stop)
            else:
                content = self._content.read(start, stop)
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


def parsed_once(parse: Callable[[PinnedFile], T]) -> Callable[[PinnedFile], T]:
    """Makes a function of a file keep its result with that file."""

    @functools.wraps(parse)
    def remembered(file: PinnedFile) -> T:
        if parse not in file.parsed:
            file.parsed[parse] = parse(file)
        result: T = file.parsed[parse]
        return result

    return remembered


SeenFiles = dict[AnyPath, PinnedFile]
_SEEN: ContextVar[SeenFiles | None] = ContextVar("seen", default=None)


@contextlib.contextmanager
def sharing_files(seen: SeenFiles) -> Iterator[None]:
    """For a run's search, which meets a file many times: all that it starts pin, fetch and parse each file once."""
    token = _SEEN.set(seen)
    try:
        yield
    finally:
        _SEEN.reset(token)


class PinnedFiles(dict[AnyPath, PinnedFile]):
    """The files of one checkpoint. Each is pinned when it is first asked for."""

    def __init__(self) -> None:
        shared = _SEEN.get()
        self._seen = {} if shared is None else shared

    def __missing__(self, path: AnyPath) -> PinnedFile:
        if path not in self._seen:
            self._seen[path] = PinnedFile(path)
        self[path] = self._seen[path]
        return self[path]


def pinned(path: AnyPath) -> PinnedFile:
    """A file that belongs to no checkpoint yet."""
    return PinnedFiles()[path]


def _version(path: AnyPath) -> tuple[int, str]:
    """The file's size, and a mark that any other content would change."""
    if not isinstance(path, Path):
        return path.version()
    status = path.stat()
    # A writer can set the time of modification back, but not the time of change.
    return status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_local(path: Path, start: int, stop: int) -> np.ndarray:
    content = byte_buffer(stop - start)
    with path.open("rb") as opened:
        opened.seek(start)
        if opened.readinto(content.data) < len(content):
            raise InputError(f"{path} is cut short: it ends before its tensors do. Copy or download it again.")
    content.flags.writeable = False  # readers share it
    return content
