"""A checkpoint's files, each opened by the reader that recognises its content."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.formats.base import START_BYTES, FileFormat, FolderFormat
from launcher.checkpoints.formats.damage import damage_explained, require_few
from launcher.checkpoints.formats.description import Description
from launcher.checkpoints.formats.table import FILE_FORMATS
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles, pinned
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor
from launcher.config.binary import is_binary, unread_model
from launcher.config.files import CONFIG_SUFFIXES, read_mapping
from launcher.errors import InputError, brief

SHARD_INDEX = ".index.json"
_USUAL_FILES = tuple(name for each in FILE_FORMATS for name in each.usual_names)
USUAL_NAMES = tuple(name + ending for name in _USUAL_FILES for ending in ("", SHARD_INDEX))
_ARCHIVES = (b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!")
_WEB_PAGES = (b"<!doc", b"<html", b"<?xml", b"<head")
_MOST_INDEX_BYTES = 16 << 20


@dataclass(frozen=True)
class Checkpoint:
    """One set of weights: a file, the files that an index lists, or a folder."""

    folder: Folder
    name: str  # of a weight file or the index of several; empty where the whole folder is the checkpoint
    folder_format: FolderFormat | None = None  # None for files, which are each recognised as they are read
    step: int | None = None
    files: PinnedFiles = field(default_factory=PinnedFiles, init=False, compare=False)  # filled by `tensors`

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}".removesuffix("/")

    def is_downloaded(self) -> bool:
        return not any(map(self.folder.needs_download, self._file_names))

    @property
    def shard_count(self) -> int | None:
        """How many model-parallel ranks the files are cut into, or None. The config's own count is often edited."""
        if self.folder_format and self.folder_format.count_shards and isinstance(self.folder, PlainFolder):
            return self.folder_format.count_shards(self.folder.path)
        return None

    @property
    def recorded_heads(self) -> int | None:
        """The number of attention heads, if the files record it."""
        if self.folder_format and self.folder_format.read_heads:
            return self.folder_format.read_heads(self._folder_path, self.files)
        return None

    @property
    def implies_gpt2_tokens(self) -> bool:
        return self.folder_format is not None and self.folder_format.implies_gpt2_tokens

    @cached_property
    def description(self) -> Description | None:
        """The config and tokenizer that the weight file carries, or None. Files of transformers' names carry none."""
        if self.folder_format or self.name in USUAL_NAMES or self.name.endswith(SHARD_INDEX):
            return None
        path = self.folder.file(self.name)
        with damage_explained(path):
            file = self.files[path]
            file_format = _format_of(file, _start_of(file))
            return file_format.describe(file) if file_format else None

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors by stored name, from the headers alone."""
        if self.folder_format:
            with damage_explained(self.folder):
                return self.folder_format.read_headers(self._folder_path, self.files)
        tensors: dict[str, Tensor] = {}
        for file in map(self.folder.file, self._file_names):
            for name, tensor in _read_file(file, self.files).items():
                first = tensors.setdefault(name, tensor)
                if first is not tensor:
                    raise InputError(f"{brief(name)} is in both {first.file} and {file}: they are of different saves.")
            with damage_explained(self):
                require_few(len(tensors))
        return tensors

    @cached_property
    def _folder_path(self) -> AnyPath:
        """The folder that is the checkpoint, downloaded if it is the hub's."""
        if isinstance(self.folder, PlainFolder):
            return self.folder.path
        assert isinstance(self.folder, HubFolder) and self.folder_format
        return self.folder.fetch(self.folder_format.is_part)

    @cached_property
    def _file_names(self) -> list[str]:
        if self.folder_format and isinstance(self.folder, HubFolder):
            return list(filter(self.folder_format.is_part, self.folder.names()))
        if not self.name.endswith(SHARD_INDEX):
            return [self.name]
        path = self.folder.file(self.name)
        shards = read_mapping(path, _MOST_INDEX_BYTES).get("weight_map")
        if not (isinstance(shards, dict) and shards):
            raise InputError(f"{path} has no weight_map. Copy or download it again.")
        for name in shards.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise InputError(f"{path} names {brief(name)}, but a shard must be a file in the same folder.")
        return sorted(set(shards.values()))


def is_recognised(path: AnyPath) -> bool:
    with damage_explained(path):
        file = pinned(path)
        return _format_of(file, _start_of(file)) is not None


def is_weight_file(path: AnyPath) -> bool:
    """Whether what was named as a config is a file of weights. Text is not, and a pipe must not be read twice."""
    if path.suffix.lower() in CONFIG_SUFFIXES or not path.is_file():
        return False
    with damage_explained(path):
        file = pinned(path)
        start = _start_of(file)
        return is_binary(start) and _format_of(file, start) is not None


def _start_of(file: PinnedFile) -> bytes:
    with file.open() as opened:
        return opened.read(START_BYTES)


def _format_of(file: PinnedFile, start: bytes) -> FileFormat | None:
    return next((each for each in FILE_FORMATS if each.recognises(file, start)), None)


def _read_file(path: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    with damage_explained(path):
        file = files[path]
        start = _start_of(file)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
        if start.lstrip().lower().startswith(_WEB_PAGES):
            raise InputError(
                f"{file} is a web page, not the weights. Download it again from the file's direct address."
            )
        if file_format := _format_of(file, start):
            return file_format.read_headers(file, files)
    if start.startswith(_ARCHIVES) or start[257:262] == b"ustar":
        raise InputError(f"{file} is an archive, not the weights themselves. Unpack it first, as with `tar -xf`.")
    if kind := unread_model(start):
        raise InputError(f"{file} is {kind}")
    raise InputError(f"{file} is in no format that launch reads: it starts with {brief(start[:16])}.")
