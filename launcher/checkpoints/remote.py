"""gs://, s3:// and https:// files, behind the few methods of `Path` that the readers use."""

import hashlib
import posixpath
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar, cast

from launcher.errors import InputError, LaunchError, brief
from launcher.util.commands import pip

T = TypeVar("T")
_EXTRAS = {"gs": "gcs", "s3": "s3", "https": "http", "http": "http"}
_PAUSES = (0.2, 1.0, 3.0)  # seconds before each further try
_SAMPLE_BYTES = 256
_FILE_ENDINGS = (
    ".json",
    ".yaml",
    ".safetensors",
    ".bin",
    ".h5",
    ".msgpack",
    ".index",
    ".pt",
    ".pth",
    ".ckpt",
    ".tar",
    ".gguf",
)


@dataclass(frozen=True)
class RemotePath:
    url: str
    fs: Any = field(compare=False, repr=False)
    listed_as_folder: bool | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, url: str) -> "RemotePath":
        scheme = url.partition("://")[0]
        if scheme not in _EXTRAS:
            raise InputError(f"{brief(url, 300)} is not an address that launch reads. Use gs://, s3:// or https://.")
        import fsspec

        try:
            return cls(url.rstrip("/"), fsspec.filesystem(scheme))
        except ImportError:
            install = pip("install", f".[{_EXTRAS[scheme]}]")
            raise InputError(f"{scheme}:// needs an extra. In the clone, run: {install}") from None

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}", self.fs)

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
    def size(self) -> int | None:
        """The file's size in bytes, or None if there is no such file."""
        try:
            info = self._with_retries(lambda: self.fs.info(self.url))
        except FileNotFoundError:
            return None
        return None if info["type"] == "directory" else info["size"]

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
        if self.url.startswith("http"):  # the web has no folders, and listing a file would download it
            return not self.url.endswith(_FILE_ENDINGS)
        return bool(self._with_retries(lambda: self.fs.isdir(self.url)))

    def iterdir(self) -> Iterator["RemotePath"]:
        """The folder's entries, or none where a web server gives no listing."""
        try:
            entries = self._with_retries(lambda: self.fs.ls(f"{self.url}/", detail=True))
        except FileNotFoundError:
            return
        for entry in entries:
            name = entry["name"].rstrip("/")
            is_the_folder_itself = name.endswith(self.url.partition("://")[2])
            if not is_the_folder_itself:
                child = f"{self.url}/{posixpath.basename(name)}"
                yield RemotePath(child, self.fs, entry["type"] == "directory")

    def open(self, mode: str = "rb") -> IO[bytes]:
        """The file, for reading. Each block comes through `read_range`, which retries and checks the range."""
        from launcher.checkpoints.remote_file import RemoteFile  # it imports fsspec, which is an extra

        if self.size is None:
            raise FileNotFoundError(2, "No such file", self.url)
        return cast(IO[bytes], RemoteFile(self.fs, self.url, self.size, self.read_range))

    def read_range(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        content: bytes = self._with_retries(lambda: self.fs.cat_file(self.url, start=start, end=stop))
        if len(content) != stop - start:
            raise InputError(f"the server of {self} does not give parts of files. Download the checkpoint first.")
        return content

    def _with_retries(self, request: Callable[[], T]) -> T:
        pauses = list(_PAUSES)
        while True:
            try:
                return request()
            except Exception as raised:  # each file system has errors of its own
                # fsspec reports every failure of a web request as a missing file, with the real one as its cause.
                is_missing = isinstance(raised, FileNotFoundError)
                error = raised.__cause__ if is_missing and raised.__cause__ else raised
                status = getattr(error, "status", None) or getattr(error, "code", None)
                is_web_failure = self.url.startswith("http") and error is not raised and status not in (403, 404)
                if is_missing and not is_web_failure:
                    raise
                if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
                    raise InputError(
                        f"no access to {self}: {error}. Log in, or for a public bucket set FSSPEC_GS_TOKEN=anon or "
                        "FSSPEC_S3_ANON=true."
                    ) from raised
                if not pauses:
                    raise LaunchError(
                        f"cannot fetch {self}: {error}. Check the network, or download it first."
                    ) from raised
                time.sleep(pauses.pop(0))


AnyPath = Path | RemotePath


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
