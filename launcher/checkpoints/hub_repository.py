"""One commit of a repository on the Hugging Face hub, and Hugging Face's cache of it."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from launcher.checkpoints.formats.table import WEIGHT_SUFFIXES
from launcher.checkpoints.hub_errors import briefly, explained, status_of
from launcher.util.cache import cache_folder, fingerprint, read_cached, write_cached

log = logging.getLogger(__name__)


class HubRepository:
    """Every file comes from one commit, and without a revision the cache needs no network."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision
        self.snapshot: Path | None = None  # in Hugging Face's cache: the folder of the first file's commit
        self._listings: dict[str | None, list[str]] = {}  # by commit

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")

    @property
    def commit(self) -> str | None:
        return self.snapshot.name if self.snapshot else None

    def cached(self, path: str) -> Path | None:
        """The file in the cache, or None if it is absent or a named branch may have moved since."""
        if self.commit is None and self.revision is not None:
            return None
        return self.last_cached(path)

    def last_cached(self, path: str) -> Path | None:
        """The file as it was last fetched under this revision, or None."""
        snapshot = self.snapshot or self._snapshot_of_revision()
        if snapshot is None or not _stays_inside(path) or not os.path.isfile(snapshot / path):
            return None
        self.snapshot = snapshot
        return snapshot / path

    def download(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        log.info("fetching %s from %s", path, self)
        with self._explained():
            return self._pinned(hf_hub_download(self.name, path, revision=self.commit or self.revision), path)

    def _pinned(self, cached: str, path: str) -> Path:
        self.snapshot = Path(cached).parents[path.count("/")]
        return Path(cached)

    @property
    def listing(self) -> list[str]:
        """The paths of the commit's files."""
        if self.snapshot is None and self.revision is None:  # a cached commit has its listing cached too
            self.snapshot = self._last_snapshot()
        if self.commit not in self._listings:
            listing = self._find_listing()
            self._listings[self.commit] = listing
        return self._listings[self.commit]

    def _last_snapshot(self) -> Path | None:
        """The folder of the commit that this revision last stood for, or None if no weights or config are in it."""
        snapshot = self._snapshot_of_revision()
        with contextlib.suppress(OSError):
            paths = _files_in(snapshot) if snapshot else []
            if any(path.endswith(("config.json", *WEIGHT_SUFFIXES)) for path in paths):
                return snapshot
        return None

    def _snapshot_of_revision(self) -> Path | None:
        """Where the cache would have this revision. Asking the hub's client would import 10 MB of networking."""
        from huggingface_hub import constants

        folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))
        revision = self.revision or "main"
        with contextlib.suppress(OSError, ValueError):
            reference = folder / "refs" / revision
            commit = reference.read_text() if reference.is_file() else revision
            if commit.isalnum():
                return folder / "snapshots" / commit
        return None

    def _find_listing(self) -> list[str]:
        """Asks for the listing, and caches it so that a later run knows which files are absent."""
        folder = cache_folder("listings") if self.snapshot else None
        key = fingerprint(str(self.snapshot))
        if stored := read_cached(folder, key):
            return list(json.loads(stored))
        from huggingface_hub import constants, model_info

        try:  # unlike list_repo_files, this does not retry for half a minute when offline
            revision = self.commit or self.revision
            files = model_info(self.name, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).siblings
        except Exception as error:
            return self._cached_listing(error)
        paths = [file.rfilename for file in files or () if _stays_inside(file.rfilename)]
        write_cached(folder, key, json.dumps(paths).encode())
        return paths

    def _cached_listing(self, error: Exception) -> list[str]:
        """The files at hand, when the hub gives no listing. A revision that it refuses is not taken from the cache."""
        if self.snapshot is None and status_of(error) not in (401, 403, 404):
            self.snapshot = self._last_snapshot()
        if self.snapshot is None:
            raise explained(error, self.name, self.revision) from error
        log.warning("%s, so only the cached files of %s are at hand", briefly(error), self)
        return _files_in(self.snapshot)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            raise explained(error, self.name, self.revision) from error


def _files_in(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def _stays_inside(path: str) -> bool:
    return not path.startswith("/") and ".." not in PurePosixPath(path).parts
