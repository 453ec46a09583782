"""Finds the checkpoints in a folder, wherever each format keeps them."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from launcher.checkpoints import training_runs
from launcher.checkpoints.containers import USUAL_NAMES, Checkpoint, is_recognised
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.formats import gpt_neox_ranks, orbax, tf_bundle, tf_names, torch_split
from launcher.checkpoints.formats.base import FolderFormat
from launcher.checkpoints.formats.table import FOLDER_FORMATS, WEIGHT_SUFFIXES
from launcher.checkpoints.hub_search import checkpoints_on_hub, choices_in
from launcher.checkpoints.remote import AnyPath, RemotePath, children_of
from launcher.errors import InputError, Option, Part

log = logging.getLogger(__name__)

_ARCHIVE_ENDINGS = (".tar", ".zstd", ".zst", ".gz", ".tgz", ".zip", ".xz", ".bz2", ".7z")
_STEP = re.compile(r"(?:checkpoint[-_]|step[-_])?([0-9]{1,18})")


class NoWeights(InputError):
    """No weights are known to be the config's, which does not stop a plan."""


def step_of(path: AnyPath | PurePath) -> int | None:
    match = _STEP.fullmatch(path.name)
    return int(match[1]) if match else None


def has_weights(folder: AnyPath) -> bool:
    return any(_checkpoints_under(folder))


def has_own_weights(folder: AnyPath) -> bool:
    """Whether a folder has weights beside those of its steps."""
    return bool(_checkpoints_in(folder))


def pick_checkpoint(place: AnyPath | HubFolder, step: int | None) -> Checkpoint:
    """The folder's own weights, which a finished run leaves; else its newest complete step; or the step asked for."""
    found = _checkpoints_at(place)
    if not found:
        raise _no_weights(place)
    steps = [each for each in found if each.step is not None]
    steps.sort(key=lambda each: each.step or 0, reverse=True)
    if step is not None:
        return _asked_step(place, steps, step)
    if found[0].step is None:
        return found[0]
    return _first_complete(steps)


def _checkpoints_at(place: AnyPath | HubFolder) -> list[Checkpoint]:
    if isinstance(place, HubFolder):
        return checkpoints_on_hub(place)
    if place.is_dir():
        found = list(_checkpoints_under(place))
        inner = None if found else training_runs.inner_folder(children_of(place))
        return _checkpoints_at(inner) if inner else found
    return _named_by_file(place) if place.is_file() else []


def _asked_step(place: AnyPath | HubFolder, steps: list[Checkpoint], step: int) -> Checkpoint:
    for checkpoint in steps:
        if checkpoint.step == step:
            return checkpoint
    known: list[Part] = ["none, so leave ", Option("step"), " out"]
    if steps:
        known = [", ".join(str(each.step) for each in reversed(steps))]
    raise InputError(Option("step", step), f" is not in {place}. Its steps are: ", *known, ".")


def _first_complete(steps: list[Checkpoint]) -> Checkpoint:
    errors = []
    for checkpoint in steps:
        try:
            checkpoint.tensors  # noqa: B018 - reading the headers is the test
        except InputError as error:
            errors.append(error)
        else:
            for skipped in errors:
                log.warning("skipping an unfinished step: %s", skipped)
            return checkpoint
    raise errors[0]


def usual_files(folder: Folder) -> list[Checkpoint]:
    name = folder.first_of(*USUAL_NAMES)
    return [Checkpoint(folder, name)] if name else []


def _named_by_file(file: AnyPath) -> list[Checkpoint]:
    """The checkpoints that a file stands for. People name a bundle by any of its files, or by the pointer beside it."""
    if file.name in (tf_names.POINTER, training_runs.LATEST) and (beside := _checkpoints_in(file.parent)):
        return beside
    if gpt_neox_ranks.is_part(file.name) and gpt_neox_ranks.recognises(file.parent):
        return _checkpoints_in(file.parent)
    if index := tf_names.index_of(file.name):
        return [_bundle(file.parent, index)]
    return [Checkpoint(PlainFolder(file.parent), file.name)]


def _bundle(folder: AnyPath, index: str) -> Checkpoint:
    return Checkpoint(PlainFolder(folder), index, step=tf_names.step_of(index))


def _checkpoints_under(folder: AnyPath) -> Iterator[Checkpoint]:
    """The folder's own checkpoints, then those of its steps."""
    for own in _checkpoints_in(folder):
        yield replace(own, step=step_of(folder)) if own.step is None else own
    for child in children_of(folder):
        if (step := step_of(child)) is not None:
            # Flax once saved each step as one msgpack file.
            if child.name.startswith("checkpoint_") and not child.is_dir():
                yield Checkpoint(PlainFolder(folder), child.name, step=step)
            elif child.is_dir():
                for checkpoint in _checkpoints_in(child):
                    yield replace(checkpoint, step=step)


def _checkpoints_in(folder: AnyPath) -> list[Checkpoint]:
    """The checkpoints that lie in the folder itself. It gives none where several are a choice for the user."""
    if orbax.UNFINISHED in folder.name:
        return []
    plain = PlainFolder(folder)
    children = children_of(folder)
    names = [child.name for child in children]
    if usual := usual_files(plain):
        return usual
    for folder_format in FOLDER_FORMATS:
        if any(map(folder_format.marks, names)) or folder_format.recognises(folder):
            return [Checkpoint(plain, "", folder_format, training_runs.global_step_of(folder))]
    if indices := tf_names.indices_in(folder, names):
        bundles = [_bundle(folder, index) for index in indices]
        # A bundle with no step is what a run started from, as OpenAI's model.ckpt is.
        return [each for each in bundles if each.step is not None] or _if_alone(bundles)
    for folder_format in FOLDER_FORMATS:
        if items := _items(children, folder_format):
            usual = [items[name] for name in folder_format.item_names if name in items]
            return usual[:1] or _if_alone(list(items.values()))
    return _loose_files(folder, children)


def _loose_files(folder: AnyPath, children: list[AnyPath]) -> list[Checkpoint]:
    """The checkpoints among files that have no usual name."""
    plain = PlainFolder(folder)
    names = [child.name for child in children]
    if torch_split.INDEX in names:
        return [Checkpoint(plain, torch_split.INDEX)]
    files = [Checkpoint(plain, child.name) for child in children if _holds_weights(child)]
    saves = training_runs.run_checkpoints(folder, children)
    if saves:
        others = [file for file in files if not file.name.endswith((".ckpt", "_states.pt"))]
        return _if_alone(others) + saves  # a finished run's own weights come first
    return training_runs.numbered(files, names) or _if_alone(files)


def _items(children: list[AnyPath], folder_format: FolderFormat) -> dict[str, Checkpoint]:
    """The checkpoints of one format in a step's subfolders, by name."""
    if not folder_format.item_names:
        return {}
    return {
        child.name: Checkpoint(PlainFolder(child), "", folder_format)
        for child in children
        if child.is_dir() and step_of(child) is None and folder_format.recognises(child)
    }


def _if_alone(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return checkpoints if len(checkpoints) == 1 else []


def _holds_weights(file: AnyPath) -> bool:
    return training_runs.is_named_as_weights(file.name) and file.is_file() and is_recognised(file)


def _no_weights(place: AnyPath | HubFolder) -> InputError:
    if isinstance(place, HubFolder) and (choices := choices_in(place)):
        return NoWeights(f"{place} has no one set of weights of its own.{choices}")
    if isinstance(place, RemotePath):
        place.require_access()
    paths = [] if isinstance(place, HubFolder) else [place, *children_of(place)]
    several = [path.name for path in paths if _holds_weights(path)]
    if len(several) > 1:
        return NoWeights(
            f"{place} has {len(several)} weight files, and nothing says which is meant: {', '.join(several[:4])}. "
            "Name one with ",
            Option("checkpoint"),
            ".",
        )
    for path in paths:
        if orbax.UNFINISHED in path.name:
            return InputError(f"{path} is a save that Orbax never finished. Use an earlier step.")
        if path.name.endswith(_ARCHIVE_ENDINGS):
            return NoWeights(
                f"{path} is an archive, and there are no weights beside it. Unpack it first, as with `tar -xf`."
            )
    files = [path.name for path in paths if path.name.endswith((*WEIGHT_SUFFIXES, tf_bundle.SUFFIX))]
    seen = f" It has {', '.join(files[:4])}." if files else ""
    return NoWeights(
        f"{place} holds no weights that launch can read.{seen} Give a folder or file with ", Option("checkpoint"), "."
    )
