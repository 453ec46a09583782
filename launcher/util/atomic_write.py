"""Writes a file or folder under a temporary name, so that nothing half made passes for finished."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.errors import InputError

_SECONDS_BETWEEN_SYNCS = 0.25
_UNFINISHED = ".unfinished-"


def check_destination(path: Path, overwrite: bool, inputs: Iterable[object]) -> None:
    """Refuses an output that cannot be written, or that would replace an input, or anything else unasked."""
    if not path.name or path.name == ".." or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write --output {path}. Name something new, in a folder that exists and is yours.")
    for source in inputs:
        if isinstance(source, Path) and _holds(path, source):
            raise InputError(f"--output {path} would replace the input {source}. Name another.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists. Add --overwrite to replace it, or name another.")


def _holds(path: Path, source: Path) -> bool:
    """Whether a path is the source or a folder above it, as the source is named or where its links lead."""
    target = path.resolve()
    return source.resolve().is_relative_to(target) or target in source.absolute().parents


def start_of(path: Path, most_bytes: int) -> bytes:
    """The first bytes of what an output would replace, or none if that is not a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(most_bytes)


@contextlib.contextmanager
def atomic_write(path: Path, overwrite: bool, guard: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """Gives the path to write to, and moves the result into place once it is on the disk.

    `guard` raises if what is there by then must not be replaced.
    """
    staging = Path(tempfile.mkdtemp(prefix=f".{path.name}{_UNFINISHED}", dir=path.parent))
    temporary = staging / "new"
    replaced = staging / "replaced"
    try:
        with _syncing(staging):
            yield temporary
        check_destination(path, overwrite, ())
        guard(path)
        if os.path.lexists(path) and (temporary.is_dir() or path.is_dir()):  # with a folder, that takes two moves
            path.rename(replaced)
        try:
            temporary.replace(path)
        except BaseException:
            if os.path.lexists(replaced):
                replaced.rename(path)
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_unfinished(folder: Path) -> None:
    """Deletes what killed writers left in a folder. Nobody may be writing there."""
    for staging in folder.glob(f".*{_UNFINISHED}*"):
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def _syncing(folder: Path) -> Iterator[None]:
    """Syncs a folder's files while they are written, which keeps the disk busy, and once more at the end."""
    ended = threading.Event()

    def sync() -> None:
        for file in filter(Path.is_file, folder.rglob("*")):
            with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:  # TensorStore renames its own
                os.fsync(opened.fileno())

    def keep_syncing() -> None:
        while not ended.wait(_SECONDS_BETWEEN_SYNCS):
            sync()

    with ThreadPoolExecutor(1) as pool:
        syncing = pool.submit(keep_syncing)
        try:
            yield
        finally:
            ended.set()
    syncing.result()  # the kernel reports a failed write only once
    sync()
