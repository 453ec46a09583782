"""Finds the checkpoints in a folder, wherever each format keeps them."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from launcher.checkpoints.containers import SHARD_INDEX, Checkpoint, is_recognised
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.formats import orbax, tf_bundle
from launcher.checkpoints.remote import AnyPath
from launcher.errors import InputError

log = logging.getLogger(__name__)

_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "flax_model.msgpack", "tf_model.h5")
_USUAL_NAMES = tuple(name + ending for name in _USUAL_FILES for ending in ("", SHARD_INDEX))
_WEIGHT_ENDINGS = (".safetensors", ".h5", ".msgpack", ".bin", ".pt", ".pth")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|opt_state).*|.*-\d+-of-\d+\..*"
)
_ARCHIVE_ENDINGS = (".tar", ".zstd", ".zst", ".gz", ".tgz", ".zip", ".xz", ".bz2", ".7z")
_STEP = re.compile(r"(?:checkpoint[-_]|step[-_])?([0-9]{1,18})")
_BUNDLE_PART = re.compile(r"(.+)\.(?:index|meta|data-\d{5}-of-\d{5})")
_ORBAX_ITEMS = ("params", "default", "state", "model")


class NoWeights(InputError):
    """No weights are known to be the config's, which does not stop a plan."""


def step_of(path: AnyPath) -> int | None:
    match = _STEP.fullmatch(path.name)
    return int(match[1]) if match else None


def has_weights(folder: AnyPath) -> bool:
    return any(_checkpoints_under(folder))


def pick_checkpoint(place: AnyPath | HubFolder, step: int | None) -> Checkpoint:
    """The folder's own weights, which a finished run leaves; else its newest complete step; or the step asked for."""
    if isinstance(place, HubFolder):
        found = list(_usual_files(place))
    else:
        found = list(_checkpoints_under(place)) if place.is_dir() else _named_by_file(place) if place.is_file() else []
    if not found:
        raise _no_weights(place)
    steps = sorted((each for each in found if each.step is not None), key=lambda each: -(each.step or 0))
    if step is not None:
        known = ", ".join(str(each.step) for each in reversed(steps)) or "none, so leave --step out"
        for checkpoint in steps:
            if checkpoint.step == step:
                return checkpoint
        raise InputError(f"--step {step} is not in {place}. Its steps are: {known}.")
    if found[0].step is None:
        return found[0]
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


def _usual_files(folder: Folder) -> Iterator[Checkpoint]:
    if name := folder.first_of(*_USUAL_NAMES):
        yield Checkpoint(folder, name)


def _named_by_file(file: AnyPath) -> list[Checkpoint]:
    """People point at a bundle by any of its files, or by the `checkpoint` file beside it."""
    if file.name == "checkpoint" and (beside := list(_checkpoints_in(file.parent))):
        return beside
    part = _BUNDLE_PART.fullmatch(file.name)
    return [_bundle(file.parent, part[1]) if part else Checkpoint(PlainFolder(file.parent), file.name)]


def _bundle(folder: AnyPath, prefix: str) -> Checkpoint:
    step = re.fullmatch(r".*-([0-9]{1,18})", prefix)
    return Checkpoint(PlainFolder(folder), prefix + tf_bundle.SUFFIX, step=int(step[1]) if step else None)


def _children(folder: AnyPath) -> list[AnyPath]:
    try:
        return sorted(folder.iterdir(), key=lambda child: child.name)
    except OSError:
        return []


def _checkpoints_under(folder: AnyPath) -> Iterator[Checkpoint]:
    for own in _checkpoints_in(folder):
        yield replace(own, step=step_of(folder)) if own.step is None else own
    for child in _children(folder):
        if (step := step_of(child)) is not None:
            # Flax once saved each step as one msgpack file.
            if child.name.startswith("checkpoint_") and not child.is_dir():
                yield Checkpoint(PlainFolder(folder), child.name, step=step)
            elif child.is_dir():
                yield from (replace(checkpoint, step=step) for checkpoint in _checkpoints_in(child))


def _checkpoints_in(folder: AnyPath) -> Iterator[Checkpoint]:
    if orbax.UNFINISHED in folder.name:
        return
    plain, children = PlainFolder(folder), _children(folder)
    names = [child.name for child in children]
    if usual := list(_usual_files(plain)):
        yield from usual
    elif any(re.fullmatch(r"shard_\d+", name) for name in names) or (folder / "shard_0" / "0.npz").is_file():
        yield Checkpoint(plain, "", "mtj")
    elif _is_orbax(folder):
        yield Checkpoint(plain, "", "orbax")
    elif prefixes := _bundle_prefixes(names) or _pointed_prefix(folder):
        bundles = [_bundle(folder, prefix) for prefix in sorted(prefixes)]
        # A bundle with no step is what a run started from, as OpenAI's model.ckpt is. Several are a choice to make.
        yield from [each for each in bundles if each.step is not None] or (bundles if len(bundles) == 1 else [])
    elif items := [child for child in children if child.is_dir() and step_of(child) is None and _is_orbax(child)]:
        usual_items = [item for name in _ORBAX_ITEMS for item in items if item.name == name]
        if usual_items or len(items) == 1:
            yield Checkpoint(PlainFolder((usual_items or items)[0]), "", "orbax")
    elif len(lone := list(filter(_holds_weights, children))) == 1:
        yield Checkpoint(plain, lone[0].name)


def _holds_weights(file: AnyPath) -> bool:
    named_so = file.name.endswith(_WEIGHT_ENDINGS) and not _NOT_WEIGHTS.fullmatch(file.name)
    return named_so and file.is_file() and is_recognised(file)


def _bundle_prefixes(names: list[str]) -> set[str]:
    """A bundle that has lost its index or its data still counts, so that the error names the lost file."""
    parts = filter(None, map(_BUNDLE_PART.fullmatch, names))
    return {part[1] for part in parts if ".ckpt" in part[0] or ".data-" in part[0]}


def pointed_path(folder: AnyPath) -> str | None:
    """What TensorFlow's `checkpoint` file names."""
    if not (folder / "checkpoint").is_file():
        return None
    with (folder / "checkpoint").open("rb") as pointer:
        match = re.search(rb'^model_checkpoint_path: *"(.*)"', pointer.read(4096), re.MULTILINE)
    return match[1].decode(errors="replace") if match else None


def _pointed_prefix(folder: AnyPath) -> set[str]:
    """For a web server that lists nothing. The pointer's own folder is another machine's, so only its name counts."""
    match = re.fullmatch(r"(?:.*[/\\])?([\w.-]+)", pointed_path(folder) or "", re.ASCII)
    return {match[1]} if match and (folder / (match[1] + tf_bundle.SUFFIX)).is_file() else set()


def _is_orbax(folder: AnyPath) -> bool:
    return orbax.UNFINISHED not in folder.name and bool(PlainFolder(folder).first_of(*orbax.MARKERS))


def _no_weights(place: AnyPath | HubFolder) -> InputError:
    paths = [] if isinstance(place, HubFolder) else [place, *_children(place)]
    for path in paths:
        if orbax.UNFINISHED in path.name:
            return InputError(f"{path} is a save that Orbax never finished. Use an earlier step.")
        if path.name.endswith(_ARCHIVE_ENDINGS):
            return NoWeights(
                f"{path} is an archive, and there are no weights beside it. Unpack it first, as with `tar -xf`."
            )
    files = [path.name for path in paths if path.name.endswith((*_WEIGHT_ENDINGS, tf_bundle.SUFFIX))]
    seen = f" It has {', '.join(files[:4])}." if files else ""
    return NoWeights(f"{place} holds no weights that launch can read.{seen} Give a folder or file with --checkpoint.")
