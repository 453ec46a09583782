"""gs://, s3:// and https:// files, behind the few methods of `Path` that the readers use."""

import hashlib
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.remote_errors import NoRanges, advice_on_denial, cause_of, is_denial, status_of
from launcher.checkpoints.remote_file import RemoteFile
from launcher.errors import InputError, LaunchError, brief
from launcher.util.commands import pip

T = TypeVar("T")
_EXTRAS = {"gs": "gcs", "s3": "s3", "https": "http", "http": "http"}
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each further try
_SAMPLE_BYTES = 256


class NoAccess(InputError):
    """A bucket, web server or proxy refuses a request."""

    status: object = None


@dataclass(frozen=True)
class RemotePath:
    url: str  # without the secrets of a web address, which only `fs` has
    fs: Any = field(compare=False, repr=False)
    listed_as_folder: bool | None = field(default=None, compare=False)
    is_named: bool = field(default=False, compare=False)  # by the user, and not just looked for

    @classmethod
    def parse(cls, text: str) -> "RemotePath":
        scheme = text.partition("://")[0]
        url = without_secrets(text.partition("?")[0]) if scheme.lower().startswith("http") else text
        problem = f"{brief(url, 300)} is not an address that launch reads. Use gs://, s3:// or https://."
        if scheme not in _EXTRAS:
            raise InputError(problem)
        try:
            return cls(url.rstrip("/"), _file_system(scheme, text), is_named=True)
        except ImportError:
            install = pip("install", f".[{_EXTRAS[scheme]}]")
            raise InputError(f"{scheme}:// needs an extra. In the clone, run: {install}") from None
        except ValueError:
            if scheme.startswith("http"):
                raise InputError(problem) from None
            raise

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}", self.fs)

    @property
    def is_on_web(self) -> bool:
        return self.url.startswith("http")

    @property
    def query(self) -> str:
        """The query that goes with each request. It is a secret."""
        return str(self.fs.query) if self.is_on_web else ""

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.url)[1]

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(posixpath.dirname(self.url), self.fs, True) if self.url.count("/") > 2 else self

    def absolute(self) -> "RemotePath":
        return self

    @cached_property
    def _info(self) -> dict[str, Any] | None:
        """What the storage says of the path, or None if there is nothing at it."""
        try:
            return dict(self._with_retries(lambda: self.fs.info(self.url)))
        except FileNotFoundError:
            return None
        except NoAccess as denial:
            if self._hides_absence(denial) and not self.is_named:
                return None
            if self.url.startswith("s3") and self.url.count("/") > 2:
                self._explain_denial()
            raise

    def _hides_absence(self, denial: NoAccess) -> bool:
        """Buckets that are read over the web answer 403 for what is not there, and for what is not signed for."""
        return self.is_on_web and (denial.status == 403 or (bool(self.query) and denial.status != 407))

    def _explain_denial(self) -> None:
        """Raises S3's reason, which it gives to GET but not to HEAD."""
        try:
            self.read_range(0, 1)
        except FileNotFoundError:
            return

    @property
    def size(self) -> int | None:
        """The file's size in bytes, or None if there is no such file."""
        return self._info["size"] if self._info and self._info["type"] != "directory" else None

    def version(self) -> tuple[int, str]:
        """The file's size now, and a mark that any other content would change."""
        self.fs.invalidate_cache(self.url)  # or a bucket's earlier listing would answer
        info = self._with_retries(lambda: self.fs.info(self.url))
        size = info["size"]
        if info["type"] == "directory" or size is None:
            raise FileNotFoundError(2, "No such file", self.url)
        if tag := info.get("generation") or info.get("ETag"):
            return size, str(tag)
        # Some web servers give only a date, in whole seconds, or nothing.
        sample = self.read_range(size // 2, min(size, size // 2 + _SAMPLE_BYTES))
        return size, f"{info.get('Last-Modified')} {hashlib.sha256(sample).hexdigest()}"

    def is_file(self) -> bool:
        return not self.listed_as_folder and self.size is not None

    def is_dir(self) -> bool:
        if self.listed_as_folder is not None:
            return self.listed_as_folder
        if self.is_on_web:  # the web has no folders, and listing a file would download it
            from launcher.checkpoints.formats.table import FILE_SUFFIXES  # the formats import this module

            return not self.url.lower().endswith(FILE_SUFFIXES)
        # Not fsspec's `isdir`, which takes a refusal for a no.
        return self._info is not None and self._info["type"] == "directory"

    def iterdir(self) -> Iterator["RemotePath"]:
        """The folder's entries, or none where a web server gives no listing."""
        try:
            entries = self._with_retries(lambda: self.fs.ls(f"{self.url}/", detail=True))
        except FileNotFoundError:
            return
        except NoAccess as denial:
            if self.is_on_web and denial.status != 407:
                return
            raise
        for entry in entries:
            name = entry["name"].rstrip("/")
            is_the_folder_itself = name.endswith(self.url.partition("://")[2])
            is_a_view_of_the_listing = self.is_on_web and "?" in name
            if not (is_the_folder_itself or is_a_view_of_the_listing):
                child = f"{self.url}/{posixpath.basename(name)}"
                yield RemotePath(child, self.fs, entry["type"] == "directory")

    def require_access(self) -> None:
        """Raises the reason if a web server refuses a folder's usual file, which a search takes for its absence."""
        if self.is_on_web and self.is_dir():
            RemotePath(f"{self.url}/config.json", self.fs, is_named=True).is_file()

    def open(self, mode: str = "rb") -> IO[bytes]:
        """The file, for reading. Each block comes through `read_range`, which retries and checks the range."""
        if self.size is None:
            raise FileNotFoundError(2, "No such file", self.url)
        return RemoteFile.opened(self.size, self.read_range)

    def read_range(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""

        def request() -> bytes:
            content: bytes = self.fs.cat_file(self.url, start=start, end=stop)
            if len(content) != stop - start:
                raise NoRanges
            return content

        return self._with_retries(request)

    def _with_retries(self, request: Callable[[], T]) -> T:
        """The answer to a request. No error keeps the client's own as its cause, since that may quote a secret."""
        pauses = list(_PAUSES)
        while True:
            try:
                return request()
            except FileNotFoundError:
                raise FileNotFoundError(2, "No such file", self.url) from None
            except NoRanges:
                raise InputError(
                    f"the server of {self} does not give parts of files. Download the checkpoint first."
                ) from None
            except Exception as error:  # each file system has errors of its own
                if is_denial(error):
                    raise self._no_access(error) from None
                if not pauses:
                    raise LaunchError(
                        f"cannot fetch {self}: {cause_of(error, self.query)}. Check the network and the proxy "
                        "variables, or download it first."
                    ) from None
                time.sleep(pauses.pop(0))

    def _no_access(self, error: Exception) -> NoAccess:
        login = getattr(getattr(self.fs, "credentials", None), "method", None)  # gcsfs's
        is_anonymous = login == "anon" or bool(getattr(self.fs, "anon", False))
        scheme = self.url.partition("://")[0]
        advice = advice_on_denial(error, scheme, is_signed=bool(self.query), is_anonymous=is_anonymous)
        denial = NoAccess(f"no access to {self}: {cause_of(error, self.query)}. {advice}")
        denial.status = status_of(error)
        return denial


def _file_system(scheme: str, address: str) -> Any:
    """fsspec's client for an address. The user's own settings of fsspec win over ours."""
    import fsspec

    if scheme == "s3":  # botocore obeys the proxy variables, and limits only silences
        return fsspec.filesystem(scheme)
    from launcher.checkpoints.web import WebFileSystem, session_options

    if scheme != "gs":
        return WebFileSystem(address)
    settings = fsspec.config.conf.get("gs", {}) | fsspec.config.conf.get("gcs", {})
    return fsspec.filesystem(scheme, session_kwargs=session_options() | settings.get("session_kwargs", {}))


AnyPath = Path | RemotePath


def is_strong_tag(mark: str) -> bool:
    """Whether the mark of a `RemotePath.version` is a generation or a strong ETag. Neither of those has a space."""
    return " " not in mark and not mark.startswith("W/")


def children_of(folder: AnyPath) -> list[AnyPath]:
    """A folder's entries in the order of their names, or none if it cannot be listed."""
    try:
        return sorted(folder.iterdir(), key=lambda child: child.name)
    except OSError:
        return []


def size_of(path: AnyPath) -> int:
    if isinstance(path, Path):
        return path.stat().st_size
    return path.size or 0
