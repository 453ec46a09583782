"""The disposable files that make later runs start quickly."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from pathlib import Path

MOST_FOLDER_BYTES = 256 << 20
_SUFFIX = ".launch"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("LAUNCH_CACHE_DIR") or f"{home}/launch"
    return Path(os.path.expanduser(root))


def cache_folder(name: str) -> Path | None:
    """A folder that only this user can write, since what it holds is executed; None if there can be none."""
    folder = cache_root() / name
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_ours = status.st_uid == os.getuid()
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if is_ours and not others_can_write else None


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def source_digest(package: Path) -> str:
    """A hash of all the Python source in a package."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def read_cached(folder: Path | None, key: str) -> bytes | None:
    """The cached entry, or None if it is missing or damaged."""
    if folder is None:
        return None
    path = entry_path(folder, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    mark_used(path)
    content = stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:_DIGEST_BYTES] else None


def write_cached(folder: Path | None, key: str, content: bytes) -> None:
    """Stores an entry. Two runs may write at once, and a full or read-only disk only makes the next run slower."""
    if folder is None:
        return
    with contextlib.suppress(OSError):
        make_room(folder, len(content), MOST_FOLDER_BYTES)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=_SUFFIX, delete=False) as temporary:
            temporary.write(hashlib.sha256(content).digest() + content)
        os.replace(temporary.name, entry_path(folder, key))


def entry_path(folder: Path, key: str) -> Path:
    return folder / (key + _SUFFIX)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def list_entries(folder: Path) -> list[tuple[os.stat_result, Path]]:
    """A folder's entries with their status, the last used first."""
    entries = [(path.stat(), path) for path in folder.glob(f"*{_SUFFIX}")]
    return sorted(entries, key=lambda entry: entry[0].st_mtime, reverse=True)


def make_room(folder: Path, size: int, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago, until `size` more bytes are within the bound."""
    for status, path in list_entries(folder):
        size += status.st_size
        if size > most_bytes:
            path.unlink(missing_ok=True)
