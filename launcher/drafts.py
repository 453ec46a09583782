"""Writes a file or folder under a temporary name, so that nothing half made passes for finished."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.errors import InputError


def check_destination(path: Path, overwrite: bool, inputs: Iterable[object]) -> None:
    if not path.name or path.name == ".." or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write --output {path}. Name something new, in a folder that exists and is yours.")
    for source in inputs:
        if isinstance(source, Path) and path.resolve() in (
            source.resolve(),
            *source.resolve().parents,
            *source.absolute().parents,
        ):
            raise InputError(f"--output {path} would replace the input {source}. Name another.")
    if os.path.lexists(path) and not overwrite:
        raise InputError(f"{path} exists. Add --overwrite to replace it, or name another.")


@contextlib.contextmanager
def drafted(path: Path, overwrite: bool) -> Iterator[Path]:
    """Gives the path to write to, and moves the result into place once it is on the disk."""
    staging = Path(tempfile.mkdtemp(prefix=f".{path.name}.unfinished-", dir=path.parent))
    try:
        yield (draft := staging / "draft")
        for written in (draft, *draft.rglob("*")):
            if written.is_file():
                with written.open("rb") as file:
                    os.fsync(file.fileno())
        check_destination(path, overwrite, ())
        if draft.is_dir() and os.path.lexists(path):  # a folder cannot replace anything in one move
            path.rename(staging / "replaced")
        try:
            draft.replace(path)
        except BaseException:
            if os.path.lexists(staging / "replaced"):
                (staging / "replaced").rename(path)
            raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
