"""Finds the tokenizer that a training config names, by paths that start from wherever the run did."""

import os
from pathlib import Path

from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.source import Source
from launcher.config.fields import Config


def training_files(source: Source) -> list[AnyPath]:
    """The vocabulary's file and any file of merges, or none unless all are at hand. The weights' own config wins."""
    for config in reversed(source.configs):
        if config.vocab_file is None:
            continue
        names = [name for name in (config.vocab_file, config.merges_file) if name]
        found = [path for name in names if (path := _find(name, config, source))]
        if len(found) == len(names):
            return found
    return []


def _find(text: str, config: Config, source: Source) -> AnyPath | None:
    """The file of that name beside the weights or the config, or else at its path from there or from here."""
    path = Path(os.path.expanduser(text))
    own_folder = config.path.absolute().parent
    folders = [folder.path for folder in source.folders_with_config if isinstance(folder, PlainFolder)]
    candidates = [folder / path.name for folder in folders]
    bases = (own_folder, own_folder.parent, *folders, Path())
    candidates += [base / path for base in bases if isinstance(base, Path)]
    return next((each for each in candidates if _is_file(each)), None)


def _is_file(path: AnyPath) -> bool:
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()  # a cluster's path may be closed to us
