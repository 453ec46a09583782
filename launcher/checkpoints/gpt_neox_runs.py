"""Where a gpt-neox run keeps its configs, and which weights such a config means."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.formats import gpt_neox_ranks
from launcher.checkpoints.remote import AnyPath, children_of
from launcher.checkpoints.search import NoWeights, has_weights
from launcher.config import gpt_neox
from launcher.config.dialects import read_fields
from launcher.config.fields import Config, Fields
from launcher.config.merged import read_merged
from launcher.errors import InputError, Option, brief

log = logging.getLogger(__name__)

_CONFIGS = "configs"  # the folder of a step's copies
_SUFFIXES = (".yml", ".yaml")


def named_files(text: str) -> list[AnyPath]:
    """The files to merge, if the option `config` lists them with commas or is a folder of them without weights."""
    whole = Path(os.path.expanduser(text))
    if os.path.isdir(whole):
        has_other_use = (whole / "config.json").is_file() or not _yaml_files(whole) or has_weights(whole)
        return [] if has_other_use else _own_files(whole)
    names = [name.strip() for name in text.split(",")]
    if len(names) == 1 or "://" in text or os.path.exists(whole) or not all(name.endswith(_SUFFIXES) for name in names):
        return []
    return [Path(os.path.expanduser(name)) for name in names]


def saved_config(checkpoint: Checkpoint, folders: Sequence[Folder], *, is_needed: bool) -> Config | None:
    """A step's copies of its configs. Other files of the run may be any run's, and count only if `is_needed`."""
    if checkpoint.folder_format is not gpt_neox_ranks.FORMAT:
        return None
    paths = [_with_yaml_files(folder) for folder in folders]
    if copies := _yaml_files(paths[0] / _CONFIGS):
        return read_merged(copies)
    if not is_needed:
        return None
    for folder in (*paths, paths[-1] / _CONFIGS):
        if files := _own_files(folder):
            return read_merged(files)
    return None


def _with_yaml_files(folder: Folder) -> AnyPath:
    """A folder's path. Of one on the hub, the YAML files in it and in its `configs` are downloaded."""
    if isinstance(folder, PlainFolder):
        return folder.path
    assert isinstance(folder, HubFolder)
    return folder.fetch(lambda path: path.endswith(_SUFFIXES) and "/" not in path.removeprefix(f"{_CONFIGS}/"))


def weights_of(config: Config) -> AnyPath:
    """The folder of a config's weights. Its paths start from wherever gpt-neox ran, and have often moved since."""
    folder: AnyPath = config.path.absolute().parent
    beside = [folder, folder.parent] if folder.name == _CONFIGS else [folder]
    if gpt_neox_ranks.recognises(beside[-1]):  # the config is one step's
        return beside[-1]
    load = config.fields.text("load")
    save = config.fields.text("save")
    named = [path for text in (save, load) if text and (path := _first_with_weights(beside, text))]
    if len({path.resolve() for path in named}) > 1:
        raise NoWeights(
            f"{config.path} loads {named[1]} and saves to {named[0]}. Say which you mean with ",
            Option("checkpoint"),
            ".",
        )
    is_fine_tune = bool(save and load and os.path.normpath(save) != os.path.normpath(load))
    # What a fine-tune loaded is its base, which must not stand in for it.
    own = save if is_fine_tune else (save or load)
    if own and (path := _first_with_weights(beside, own)):
        return path
    if place := next(filter(has_weights, beside), None):
        if own:
            log.warning("%s is not there: using the weights beside the config, in %s", own, place)
        return place
    if own and (path := _first_with_weights([Path()], own)):
        return path
    stated = f"{brief(without_secrets(own), 300)}, which holds no weights" if own else "no checkpoint"
    raise NoWeights(f"{config.path} names {stated}, and none lie beside it. Give them with ", Option("checkpoint"), ".")


def _first_with_weights(bases: Sequence[AnyPath], text: str) -> Path | None:
    paths = (base / os.path.expanduser(text) for base in bases if isinstance(base, Path))
    return next((path for path in paths if os.path.isdir(path) and has_weights(path)), None)


def _yaml_files(folder: AnyPath) -> list[AnyPath]:
    return [path for path in children_of(folder) if path.suffix in _SUFFIXES and not path.name.startswith(".")]


def _own_files(folder: AnyPath) -> list[AnyPath]:
    """The YAML files of a folder that holds a config of gpt-neox. A part of one may have any of its many keys."""
    files = {path: _keys_of(path) for path in _yaml_files(folder)}
    if not any(map(gpt_neox.recognises, files.values())):
        return []
    return [path for path, fields in files.items() if "family" not in fields.values]


def _keys_of(path: AnyPath) -> Fields:
    try:
        return read_fields(path)
    except InputError:  # merging reports it, unless the folder is some other program's
        return Fields({})
