"""The places that hold a model's files: a folder on disk or in a bucket, or a repository on the Hugging Face hub."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from launcher.checkpoints.remote import AnyPath
from launcher.errors import InputError, LaunchError, Option
from launcher.util.cache import cache_folder, fingerprint, read_cached, write_cached

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".json", ".yaml", ".yml", ".safetensors", ".bin")


class Folder(Protocol):
    def first_of(self, *names: str) -> str | None:
        """One of the names that is here, preferring the earlier."""

    def file(self, name: str) -> AnyPath:
        """The file, downloaded if it is the hub's."""

    def needs_download(self, name: str) -> bool: ...


def is_hub_id(text: str, base: Path = Path()) -> bool:
    """Whether a text is `owner/name`, and not a mistyped path: one that names a file, or starts in a folder here."""
    if not _HUB_ID.fullmatch(text) or text.endswith(_FILE_SUFFIXES):
        return False
    return not (base / text).parent.is_dir()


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
    """A repository on the hub. Every file comes from one commit, and without a revision the cache needs no network."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        self._revision = revision
        self.snapshot: Path | None = None  # in Hugging Face's cache: the folder of the first file's commit
        self._listings: dict[str | None, list[str]] = {}  # by commit

    @property
    def commit(self) -> str | None:
        return self.snapshot.name if self.snapshot else None

    def is_cached(self) -> bool:
        """Whether the model's config is in the cache, under this revision. It asks nothing of the hub."""
        return self._from_cache("config.json") is not None

    def __str__(self) -> str:
        return self.repository + (f"@{self._revision}" if self._revision else "")

    def first_of(self, *names: str) -> str | None:
        if self.snapshot is None:  # a cached commit has its listing cached too
            self._cached("config.json")
        for name in names:
            if self._cached(name):
                return name
        return next((name for name in names if name in self._listing), None)

    def file(self, name: str) -> Path:
        return self._cached(name) or self._download(name)

    def needs_download(self, name: str) -> bool:
        return self._cached(name) is None

    def _cached(self, name: str) -> Path | None:
        if self.commit is None and self._revision is not None:
            return None  # the branch may have moved
        return self._from_cache(name)

    def _from_cache(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        with self._explained():
            found = try_to_load_from_cache(self.repository, name, revision=self.commit or self._revision)
        return self._pinned(found) if isinstance(found, str) else None

    def _download(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        log.info("fetching %s from %s", name, self)
        with self._explained():
            return self._pinned(hf_hub_download(self.repository, name, revision=self.commit or self._revision))

    def _pinned(self, path: str) -> Path:
        self.snapshot = Path(path).parent
        return Path(path)

    @property
    def _listing(self) -> list[str]:
        if self.commit not in self._listings:
            listing = self._find_listing()
            self._listings[self.commit] = listing
        return self._listings[self.commit]

    def _find_listing(self) -> list[str]:
        """The names of the commit's files. They are cached, so that a later run knows which are absent."""
        from huggingface_hub import constants, model_info

        folder = cache_folder("listings") if self.snapshot else None
        key = fingerprint(str(self.snapshot))
        if stored := read_cached(folder, key):
            return list(json.loads(stored))
        try:
            with self._explained():  # unlike list_repo_files, this does not retry for half a minute when offline
                revision = self.commit or self._revision
                files = model_info(
                    self.repository, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
                ).siblings
        except LaunchError as error:
            if self.snapshot is None and not isinstance(error, InputError):
                self._from_cache("config.json")
            if self.snapshot is None:
                raise
            log.warning("cannot reach the hub, so only the cached files of %s are at hand", self)
            return [path.name for path in self.snapshot.iterdir()]
        names = [file.rfilename for file in files or ()]
        write_cached(folder, key, json.dumps(names).encode())
        return names

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, ValueError):
                raise InputError(
                    f"{self} is neither a path here nor a model that the hub will give us. Check the spelling, "
                    "and for a private model run `hf auth login`."
                ) from error
            cause = str(error).strip().partition("\n")[0]
            raise LaunchError(
                f"cannot fetch {self} from the hub: {cause}. Check the network "
                "and free disk space, or give a local copy with ",
                Option("checkpoint"),
                ".",
            ) from error
