"""Finds the weight files in a folder, and opens each with the reader that recognises its content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoints import pytorch, safetensors
from launcher.checkpoints.folders import Folder, LocalFolder
from launcher.checkpoints.tensor import Tensor
from launcher.config.files import read_mapping
from launcher.errors import InputError, brief

_READERS = (safetensors, pytorch)
_INDEX = ".index.json"
_WEIGHT_NAMES = tuple(name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", _INDEX))
_STEP_FOLDER = re.compile(r"(?:checkpoint[-_]|step[-_])?([0-9]{1,18})")
_MOST_INDEX_BYTES = 16 << 20


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    name: str  # a weight file, or the index of several

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"

    def is_on_disk(self) -> bool:
        return not any(map(self.folder.needs_download, self._file_names()))

    def _file_names(self) -> list[str]:
        if not self.name.endswith(_INDEX):
            return [self.name]
        path = self.folder.file(self.name)
        shards = read_mapping(path, _MOST_INDEX_BYTES).get("weight_map")
        if not (isinstance(shards, dict) and shards):
            raise InputError(f"{path} has no weight_map. Copy or download it again.")
        for name in shards.values():
            if not isinstance(name, str) or Path(name).name != name:
                raise InputError(f"{path} names {brief(name)}, but a shard must be a file in the same folder.")
        return sorted(set(shards.values()))

    def read_headers(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for file in map(self.folder.file, self._file_names()):
            for name, tensor in _read_file(file).items():
                if (first := tensors.setdefault(name, tensor)) is not tensor:
                    raise InputError(f"{brief(name)} is in both {first.file} and {file}: they are of different saves.")
        return tensors


def checkpoint_in(folder: Folder) -> Checkpoint | None:
    name = folder.first_of(*_WEIGHT_NAMES)
    return Checkpoint(folder, name) if name else None


def step_of(folder: Path) -> int | None:
    match = _STEP_FOLDER.fullmatch(folder.name)
    return int(match[1]) if match and folder.is_dir() else None


def steps_in(path: Path) -> dict[int, Path]:
    """The step folders of a training run, newest first."""
    steps = {step: child for child in path.glob("*") if (step := step_of(child)) is not None}
    return dict(sorted(steps.items(), reverse=True))


def checkpoints_under(path: Path) -> Iterator[Checkpoint]:
    """The folder's own weights, which a finished run leaves, and then those of its steps."""
    return filter(None, (checkpoint_in(LocalFolder(folder)) for folder in (path, *steps_in(path).values())))


def no_weights(place: object) -> InputError:
    return InputError(
        f"{place} holds no weights that launch can read: it looks for {', '.join(_WEIGHT_NAMES)}. "
        "Give the right folder or file with --checkpoint."
    )


def _read_file(file: Path) -> dict[str, Tensor]:
    try:
        with file.open("rb") as opened:
            start = opened.read(256)
        for reader in _READERS:
            if reader.recognises(start):
                tensors: dict[str, Tensor] = reader.read_headers(file)
                return tensors
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}.") from None
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if start.lstrip().startswith(b"<"):
        raise InputError(f"{file} is a web page, not the weights. Download it again from the file's direct address.")
    raise InputError(f"{file} is neither a safetensors nor a PyTorch file: it starts with {brief(start[:16])}.")
