"""A checkpoint's files, each opened by the reader that recognises its content."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from launcher.checkpoints.folders import Folder, PlainFolder
from launcher.checkpoints.formats import flax, keras, mtj_shards, orbax, pytorch, safetensors, tf_bundle
from launcher.checkpoints.formats.damage import damage_explained, require_few
from launcher.checkpoints.pinned import PinnedFiles
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor
from launcher.config.binary import unread_model
from launcher.config.files import read_mapping
from launcher.errors import InputError, brief

SHARD_INDEX = ".index.json"
_READERS = (safetensors, pytorch, keras, flax)
_FOLDER_READERS = {"mtj": mtj_shards.read_headers, "orbax": orbax.read_headers}
_ARCHIVES = (b"\x28\xb5\x2f\xfd", b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"Rar!")
_START_BYTES, _MOST_INDEX_BYTES = 512, 16 << 20


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    name: str  # of a weight file or the index of several; empty where the whole folder is the checkpoint
    layout: Literal["files", "mtj", "orbax"] = "files"
    step: int | None = None
    files: PinnedFiles = field(default_factory=PinnedFiles, init=False, compare=False)  # filled by `tensors`

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}".removesuffix("/")

    def is_downloaded(self) -> bool:
        return not any(map(self.folder.needs_download, self._file_names()))

    @property
    def shard_count(self) -> int | None:
        """Of a mesh-transformer-jax checkpoint, from its files: the config's own count is often edited."""
        return (
            mtj_shards.count_shards(self.folder.path)
            if self.layout == "mtj" and isinstance(self.folder, PlainFolder)
            else None
        )

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By stored name, from the headers alone."""
        if self.layout != "files":
            assert isinstance(self.folder, PlainFolder)
            with damage_explained(self.folder):
                return _FOLDER_READERS[self.layout](self.folder.path, self.files)
        tensors: dict[str, Tensor] = {}
        for file in map(self.folder.file, self._file_names()):
            for name, tensor in _read_file(file, self.files).items():
                if (first := tensors.setdefault(name, tensor)) is not tensor:
                    raise InputError(f"{brief(name)} is in both {first.file} and {file}: they are of different saves.")
            with damage_explained(self):
                require_few(len(tensors))
        return tensors

    def _file_names(self) -> list[str]:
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


def is_recognised(file: AnyPath) -> bool:
    with damage_explained(file), file.open("rb") as opened:
        start = opened.read(_START_BYTES)
    return any(reader.recognises(start) for reader in _READERS)


def _read_file(path: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    with damage_explained(path):
        file = files[path]
        with file.open() as opened:
            start = opened.read(_START_BYTES)
        if start.startswith(b"version https://git-lfs"):
            raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
        if start.lstrip()[:5].lower() in (b"<!doc", b"<html", b"<?xml", b"<head"):
            raise InputError(
                f"{file} is a web page, not the weights. Download it again from the file's direct address."
            )
        if path.name.endswith(tf_bundle.SUFFIX) or tf_bundle.is_index(file):
            return tf_bundle.read_headers(file, files)
        for reader in _READERS:
            if reader.recognises(start):
                tensors: dict[str, Tensor] = reader.read_headers(file)
                return tensors
    if start.startswith(_ARCHIVES) or start[257:262] == b"ustar":
        raise InputError(f"{file} is an archive, not the weights themselves. Unpack it first, as with `tar -xf`.")
    if kind := unread_model(start):
        raise InputError(f"{file} is {kind}")
    raise InputError(f"{file} is in no format that launch reads: it starts with {brief(start[:16])}.")
