"""Keeps an --output from replacing the files of the model that the run reads."""

import os
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoints.adapters.adapter import ADAPTER_FILES
from launcher.checkpoints.containers import SHARD_INDEX
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.source import CONFIG_NAMES
from launcher.config.binary import TELLING_BYTES, is_binary
from launcher.config.generation import GENERATION_CONFIG
from launcher.errors import InputError
from launcher.preflight.stages import Preflight
from launcher.tokenizer.loading import TOKENIZER_FILES
from launcher.tokenizer.training_run import training_files
from launcher.util.atomic_write import start_of

_NAMES = (*CONFIG_NAMES, GENERATION_CONFIG, *TOKENIZER_FILES, *ADAPTER_FILES, "checkpoint", "meta.json")
_ORBAX_NAMES = ("_METADATA", "_CHECKPOINT_METADATA", "_sharding", ".zarray", "zarr.json")


def refuse_model_file(output: Path, preflight: Preflight) -> None:
    """Refuses a text output that would replace one of the model's files."""
    if not output.is_file():
        return
    is_input = any(output.samefile(path) for path in model_files(preflight))
    is_among_them = any(_lies_in(output, folder) for folder in _local_folders(preflight))
    if is_input or (is_among_them and _is_weights(output)):
        raise InputError(f"--output {output} would replace the input: it is one of the model's files. Name another.")


def model_files(preflight: Preflight) -> Iterator[Path]:
    """The model's files that are on this machine."""
    configs = preflight.source.configs if preflight.has_source else []
    paths = [path for config in (preflight.config, *configs) for path in (config.path, *config.merged_paths)]
    if preflight.has_source:
        paths += training_files(preflight.source)
    if preflight.model.tokenizer:
        paths.append(Path(preflight.model.tokenizer).expanduser())
    if preflight.has_source and preflight.source.checkpoint.is_downloaded():
        checkpoint = preflight.source.checkpoint
        checkpoint.tensors  # noqa: B018 - reading the headers finds the files
        paths += checkpoint.files
    if preflight.config.tokenizer:
        paths.append(preflight.config.path.parent / preflight.config.tokenizer)
    for folder in _local_folders(preflight):
        paths += [folder / name for name in _NAMES]
        paths += folder.glob(f"*{SHARD_INDEX}")
    return (path for path in paths if isinstance(path, Path) and os.path.isfile(path))


def _local_folders(preflight: Preflight) -> Iterator[Path]:
    folders: list[Folder] = list(preflight.source.folders_with_config) if preflight.has_source else []
    if not preflight.weights_optional and preflight.saved_tokenizer:
        folders.append(preflight.saved_tokenizer.folder)
    for folder in folders:
        if isinstance(folder, HubFolder) and folder.snapshot:
            yield folder.snapshot
        elif isinstance(folder, PlainFolder) and isinstance(folder.path, Path):
            yield folder.path


def _is_weights(file: Path) -> bool:
    """Whether a file in the model's folders belongs to weights. Any binary one does, read by this run or not."""
    return file.name in _ORBAX_NAMES or is_binary(start_of(file, TELLING_BYTES))


def _lies_in(file: Path, folder: Path) -> bool:
    """Whether a file is in a folder, either as it is named or where its links lead."""
    return any(place.is_relative_to(folder.resolve()) for place in (file.parent.resolve(), file.resolve()))
