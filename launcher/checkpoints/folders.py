"""The places that hold a model's files: a folder on disk or in a bucket, or a repository on the Hugging Face hub."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Protocol

from launcher.checkpoints.formats.table import FILE_SUFFIXES
from launcher.checkpoints.hub_repository import HubRepository
from launcher.checkpoints.remote import AnyPath
from launcher.errors import InputError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PATH = re.compile(rf"{_HUB_ID.pattern}(/\w[\w .,=+()-]*)+/?", re.ASCII)


class Folder(Protocol):
    def first_of(self, *names: str) -> str | None:
        """One of the names that is here, preferring the earlier."""

    def file(self, name: str) -> AnyPath:
        """The file, downloaded if it is the hub's."""

    def needs_download(self, name: str) -> bool: ...


def is_hub_id(text: str, base: Path = Path()) -> bool:
    """Whether a text is `owner/name`, and not a mistyped path: one that names a file, or starts in a folder here."""
    if not _HUB_ID.fullmatch(text) or text.endswith(FILE_SUFFIXES):
        return False
    return not (base / text).parent.is_dir()


def is_on_hub(text: str, base: Path = Path()) -> bool:
    """Whether a text is a hub id, alone or followed by the path of a folder or file in that repository."""
    if _HUB_PATH.fullmatch(text):
        return not os.path.isdir(base / text.partition("/")[0])
    return is_hub_id(text, base)


@dataclass(frozen=True)
class PlainFolder:
    """A folder on disk, in a bucket or on a web server."""

    path: AnyPath

    def __str__(self) -> str:
        return str(self.path)

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if (self.path / name).is_file()), None)

    def file(self, name: str) -> AnyPath:
        if not self.first_of(name):
            raise InputError(f"{self.path / name} is missing. Copy or download the checkpoint again.")
        return self.path / name

    def needs_download(self, name: str) -> bool:
        return False


class HubFolder:
    """A repository on the hub, or a folder in one. `hub_id` may go on to name that folder, or a file in it."""

    def __init__(self, hub_id: str, revision: str | None) -> None:
        parts = hub_id.rstrip("/").split("/")
        self.repository = HubRepository("/".join(parts[:2]), revision)
        inside = parts[2:]
        self.named_file = inside.pop() if inside and inside[-1].endswith(FILE_SUFFIXES) else None
        self.path = PurePosixPath(*inside)  # from the repository's root

    def __str__(self) -> str:
        return "/".join([str(self.repository), *self.path.parts])

    def id_of(self, path: str) -> str:
        """What names a file or folder under this one."""
        return str(PurePosixPath(self.repository.name, self.path, path))

    @property
    def parent(self) -> "HubFolder":
        """The folder above, in the same commit."""
        other = copy.copy(self)
        other.path = self.path.parent
        other.named_file = None
        return other

    @property
    def snapshot(self) -> Path | None:
        """This folder in Hugging Face's cache, or None until the commit is known."""
        return self.repository.snapshot / self.path if self.repository.snapshot else None

    def is_cached(self) -> bool:
        """Whether the model's config is in the cache, under this revision. It asks nothing of the hub."""
        return self.repository.last_cached(self.path_of("config.json")) is not None

    def path_of(self, name: str) -> str:
        """A file's path from the repository's root."""
        return str(self.path / name)

    def paths(self) -> list[str]:
        """The paths of all the files under this folder, from it."""
        prefix = "".join(f"{part}/" for part in self.path.parts)
        return sorted(path.removeprefix(prefix) for path in self.repository.listing if path.startswith(prefix))

    def names(self) -> list[str]:
        return [path for path in self.paths() if "/" not in path]

    def first_of(self, *names: str) -> str | None:
        for name in names:
            if not self.needs_download(name):
                return name
        listing = self.repository.listing
        return next((name for name in names if self.path_of(name) in listing), None)

    def file(self, name: str) -> Path:
        path = self.path_of(name)
        return self.repository.cached(path) or self.repository.download(path)

    def needs_download(self, name: str) -> bool:
        return self.repository.cached(self.path_of(name)) is None

    def fetch(self, is_wanted: Callable[[str], object]) -> Path:
        """Downloads the wanted files, for a reader that looks for them in a folder. Returns that folder."""
        for path in filter(is_wanted, self.paths()):
            self.file(path)
        return self.snapshot or Path(os.devnull)
