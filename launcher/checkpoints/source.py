"""Works out which config, weights and tokenizer the model options mean."""

import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizers import Tokenizer

from launcher.checkpoints.containers import Checkpoint, checkpoint_in, checkpoints_under, no_weights, step_of, steps_in
from launcher.checkpoints.folders import Folder, HubFolder, LocalFolder, is_hub_id
from launcher.checkpoints.tokenizer import read_tokenizer, tokenizer_in
from launcher.config.fields import Config
from launcher.config.files import bundled_configs, read_config
from launcher.errors import InputError, brief, suggest
from launcher.options import ModelOptions

log = logging.getLogger(__name__)

_CONFIG = "config.json"


@dataclass(frozen=True)
class Source:
    options: ModelOptions
    config: Config
    checkpoint: Checkpoint
    saved_config: Config | None  # the one that lies with the weights

    @property
    def is_local(self) -> bool:
        return isinstance(self.checkpoint.folder, LocalFolder)

    def find_tokenizer(self, vocab_size: int) -> Tokenizer | None:
        """Never a guess: a model with GPT-2's number of tokens may have other tokens."""
        if self.options.tokenizer is not None:
            return _named_tokenizer(self.options.tokenizer, Path())
        named, base = self.config.tokenizer, self.config.path.parent
        if named and named != self.config.checkpoint and self.options.checkpoint is None:
            return _named_tokenizer(named, base)
        folders: list[Folder] = [self.checkpoint.folder]
        if isinstance(own := self.checkpoint.folder, LocalFolder):
            if step_of(own.path.absolute()) is not None:
                folders.append(LocalFolder(own.path.absolute().parent))
            folders.append(LocalFolder(base))
        beside = next(filter(None, map(tokenizer_in, folders)), None)
        if beside is None and named and vocab_size == self.config.spec.vocab_size:
            return _named_tokenizer(named, base)
        return beside


def find_source(options: ModelOptions) -> Source:
    named = _locate_config(options)
    config = read_config(named) if isinstance(named, Path) and not named.is_dir() else None
    if options.checkpoint is not None:
        place = _locate(options.checkpoint, Path(), options.revision, "--checkpoint")
    else:
        place = named if config is None else _own_weights(config, options.revision)
    checkpoint = _pick_checkpoint(place, options)
    saved_in = (checkpoint.folder, _as_folder(place))
    saved = next((folder.file(_CONFIG) for folder in saved_in if folder.first_of(_CONFIG)), None)
    if config is None:
        folder = _as_folder(named)
        path = saved if options.checkpoint is None else folder.first_of(_CONFIG) and folder.file(_CONFIG)
        if not path:
            raise InputError(
                f"{folder} has no {_CONFIG}. Describe the model with --config, such as --config gpt2, and give "
                "these weights with --checkpoint."
            )
        config = read_config(path)
    saved_config = None if saved is None else config if saved.samefile(config.path) else read_config(saved)
    if saved_config is not None:
        _require_same_maths(config, saved_config)
    return Source(options, config, checkpoint, saved_config)


def _as_folder(place: Path | HubFolder) -> Folder:
    return place if isinstance(place, HubFolder) else LocalFolder(place if place.is_dir() else place.parent)


def _locate(text: str, base: Path, revision: str | None, role: str) -> Path | HubFolder:
    path = base / os.path.expanduser(text)
    if text and os.path.exists(path):
        return path
    if is_hub_id(text, base):
        return HubFolder(text, revision)
    if "://" in text:
        raise InputError(f"{role} is {brief(text)}, but launch reads only local paths and hub ids. Download it first.")
    raise InputError(f"{role} is {brief(text, 300)}, but {path.absolute()} does not exist. Correct the path.")


def _locate_config(options: ModelOptions) -> Path | HubFolder:
    text, bundled = options.config, bundled_configs()
    # A model saved in ./gpt2 wins over the bundled name, lest the base model stand in for it.
    if text.lower() in bundled and not (Path(text).is_dir() and any(checkpoints_under(Path(text)))):
        return bundled[text.lower()]
    if not os.path.exists(os.path.expanduser(text)) and "/" not in text:
        raise InputError(
            f"--config {brief(text)} is not a file or folder here, a bundled name, or a hub id (owner/name). "
            + suggest(text.lower(), bundled)
        )
    return _locate(text, Path(), options.revision if options.checkpoint is None else None, "--config")


def _own_weights(config: Config, revision: str | None) -> Path | HubFolder:
    folder, named = config.path.parent, config.checkpoint
    if named is None:
        return folder
    if not os.path.exists(folder / os.path.expanduser(named)) and any(checkpoints_under(folder)):
        if Path(named).name != folder.resolve().name:
            raise InputError(
                f"{config.path} names the checkpoint {brief(named, 300)}, which is not on this machine, while other "
                f"weights lie beside it in {folder.absolute()}. Say which you mean with --checkpoint."
            )
        log.warning("%s is not on this machine: using the weights beside the config, in %s", named, folder.absolute())
        return folder
    return _locate(named, folder, revision or config.revision, f"{config.path}: checkpoint")


def _pick_checkpoint(place: Path | HubFolder, options: ModelOptions) -> Checkpoint:
    if isinstance(place, Path) and options.revision is not None:
        raise InputError(f"--revision is for models on the hub, but {place} is local. Leave it out.")
    if options.step is not None:
        steps = steps_in(place) if isinstance(place, Path) and place.is_dir() else {}
        if options.step not in steps:
            known = ", ".join(map(str, sorted(steps))) or "none, so leave --step out"
            raise InputError(f"--step {options.step} is not in {place}. Its steps are: {known}.")
        place = steps[options.step]
    if isinstance(place, HubFolder):
        candidates = list(filter(None, [checkpoint_in(place)]))
    elif place.is_dir():
        candidates = list(checkpoints_under(place))
        if len(candidates) > 1 and candidates[0].folder != LocalFolder(place):
            return _newest_complete(candidates)
    else:
        candidates = [Checkpoint(LocalFolder(place.parent), place.name)]
    if not candidates:
        raise no_weights(place)
    return candidates[0]


def _newest_complete(steps: list[Checkpoint]) -> Checkpoint:
    for checkpoint in steps[:-1]:
        try:
            checkpoint.read_headers()
        except InputError as error:
            log.warning("skipping an unfinished step: %s", error)
        else:
            return checkpoint
    return steps[-1]


def _require_same_maths(given: Config, saved: Config) -> None:
    """Shapes reveal neither the head count nor the windows, so a wrong config would run and predict nonsense."""
    ours, theirs = asdict(given.spec), asdict(saved.spec)
    shown_by_tensors = ("vocab_size", "context", "tied_head")
    if differences := [
        f"{key} {brief(ours[key], 40)} against {brief(theirs[key], 40)}"
        for key in ours
        if ours[key] != theirs[key] and key not in shown_by_tensors
    ]:
        raise InputError(
            f"{given.path} disagrees with {saved.path}, which lies with the weights: {'; '.join(differences)}. "
            "Give the checkpoint itself as --config, or correct the config that is wrong."
        )


def _named_tokenizer(text: str, base: Path) -> Tokenizer:
    bundled = bundled_configs().get(text.lower())
    if bundled and not (base / text).exists():
        text = read_config(bundled).tokenizer or text
    place = _locate(text, base, None, "the tokenizer")
    if isinstance(place, Path) and not place.is_dir():
        return read_tokenizer(LocalFolder(place.parent), place.name)
    if tokenizer := tokenizer_in(_as_folder(place)):
        return tokenizer
    raise InputError(f"{place} has no tokenizer.json, vocab.json or encoder.json. Give the folder that has one.")
