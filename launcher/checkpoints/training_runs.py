"""Finds the steps in the run folders of Lightning, DeepSpeed, gpt-neox, build-nanogpt, llm.c and hand-written loops."""

import logging
import re
from dataclasses import replace
from pathlib import PurePath

from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.formats import gpt_neox_ranks
from launcher.checkpoints.formats.table import WEIGHT_SUFFIXES
from launcher.checkpoints.remote import AnyPath, children_of

log = logging.getLogger(__name__)

LATEST = "latest"  # DeepSpeed's text file, which names a step's folder
_MODEL_STATES = "_model_states.pt"
_DEEPSPEED_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
_DEEPSPEED_STEP = re.compile(r"global_step([0-9]{1,18})")
_LIGHTNING_FOLDER = re.compile(r"lightning_logs|version_[0-9]+|checkpoints?|.*\.ckpt")
_LIGHTNING_LAST = re.compile(r"last(-v[0-9]+)?\.ckpt")
_LIGHTNING_VERSION = re.compile(r"version_([0-9]{1,18})")
_NOT_WEIGHTS = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|opt_state).*|.*-\d+-of-\d+\..*"
    r"|gpt2_tokenizer\.bin|.*optim_states\.pt"
)
_NUMBERED = re.compile(
    r"(|.*[-_])(model[-_]|(?:checkpoint|ckpt|step|iter|epoch)[-_]?)([0-9]{1,18})\.(pt|pth|bin|tar|pth\.tar|ckpt)"
)


def is_named_as_weights(name: str) -> bool:
    """Whether a file's name fits whole weights, and not a shard or what else a trainer saves."""
    return name.endswith(WEIGHT_SUFFIXES) and not _NOT_WEIGHTS.fullmatch(name)


def run_checkpoints(folder: AnyPath, children: list[AnyPath]) -> list[Checkpoint]:
    """The checkpoints that a trainer's own layout puts in or under a folder. One that has no step is the newest."""
    return _deepspeed(folder, children) or _lightning(children)


def numbered(checkpoints: list[Checkpoint], names: list[str]) -> list[Checkpoint]:
    """Files with their steps, if their names differ only in one. `names` are all those in their folder."""
    matches = [match for each in checkpoints if (match := _NUMBERED.fullmatch(each.name))]
    series = {match.group(1, 2, 4) for match in matches}
    if len(matches) < len(checkpoints) or len(series) != 1:
        return []
    marks_steps = any(name.startswith("DONE_") for name in names)  # llm.c does, once each is written
    steps = []
    for checkpoint, match in zip(checkpoints, matches, strict=True):
        if not marks_steps or f"DONE_{match[3]}" in names:
            steps.append(replace(checkpoint, step=int(match[3])))
    return _newest_first(steps)


def _newest_first(steps: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(steps, key=lambda each: each.step or 0, reverse=True)


def global_step_of(folder: AnyPath | PurePath) -> int | None:
    """The step in the name of a folder that DeepSpeed saved, or None."""
    match = _DEEPSPEED_STEP.fullmatch(folder.name)
    return int(match[1]) if match else None


def run_folders(folder: AnyPath, name: str) -> list[AnyPath]:
    """The folders above a weight file's own that belong to its run, nearest first."""
    above = []
    # A rank's file may lie in a folder of any name that the trainer chose.
    if name.endswith(_MODEL_STATES) or global_step_of(folder) is not None:
        folder = folder.parent
        above.append(folder)
    if name.endswith((_MODEL_STATES, ".ckpt")):
        while _LIGHTNING_FOLDER.fullmatch(folder.name) and folder.parent != folder:
            folder = folder.parent
            above.append(folder)
    return above


def _deepspeed(folder: AnyPath, children: list[AnyPath]) -> list[Checkpoint]:
    by_name = {child.name: child for child in children}
    if any(name in by_name for name in _DEEPSPEED_FILES):
        return _deepspeed_step(folder)
    steps = [each for child in children if _DEEPSPEED_STEP.fullmatch(child.name) for each in _deepspeed_step(child)]
    steps = _newest_first(steps)
    tag = _latest_tag(by_name[LATEST]) if LATEST in by_name else ""
    if tag not in by_name:
        return steps
    latest = [replace(each, step=None) for each in _deepspeed_step(by_name[tag])]
    is_newest = bool(steps) and tag == f"global_step{steps[0].step}"
    return steps if is_newest else latest + steps


def _deepspeed_step(folder: AnyPath) -> list[Checkpoint]:
    plain = PlainFolder(folder)
    step = global_step_of(folder)
    if gpt_neox_ranks.recognises(folder):
        return [Checkpoint(plain, "", gpt_neox_ranks.FORMAT, step)]
    name = plain.first_of(*_DEEPSPEED_FILES)
    return [Checkpoint(plain, name, step=step)] if name else []


def _latest_tag(file: AnyPath) -> str:
    """The name of the folder that DeepSpeed saved last."""
    if not file.is_file():
        return ""
    with file.open("rb") as opened:
        return opened.read(256).decode(errors="replace").strip()


def _lightning(children: list[AnyPath]) -> list[Checkpoint]:
    """The saves among a folder's entries: last.ckpt, and those whose names have a step, or failing that an epoch."""
    saves = [child for child in children if child.name.endswith(".ckpt")]
    saves.sort(key=_repeat_of, reverse=True)
    unit = "step" if any("step=" in save.name for save in saves) else "epoch"
    last = []
    steps = []
    for save in saves:
        number = re.search(rf"{unit}=([0-9]{{1,18}})", save.name)
        if number:
            steps += [replace(each, step=int(number[1])) for each in _lightning_save(save)]
        elif _LIGHTNING_LAST.fullmatch(save.name):
            last += [replace(each, step=None) for each in _lightning_save(save)]
    return last[:1] + _newest_first(steps)


def _repeat_of(save: AnyPath) -> int:
    """Lightning adds -v1, -v2 and so on to a name that is taken."""
    match = re.search(r"-v([0-9]{1,18})\.ckpt$", save.name)
    return int(match[1]) if match else 0


def _lightning_save(save: AnyPath) -> list[Checkpoint]:
    if save.is_file():
        return [Checkpoint(PlainFolder(save.parent), save.name)]
    return _deepspeed_step(save / "checkpoint")  # under DeepSpeed, a save is a folder


def inner_folder(children: list[AnyPath]) -> AnyPath | None:
    """The subfolder in which a trainer keeps its saves, for a folder that has none of its own."""
    by_name = {child.name: child for child in children}
    if "lightning_logs" in by_name:
        return by_name["lightning_logs"]
    versions = {int(match[1]): child for child in children if (match := _LIGHTNING_VERSION.fullmatch(child.name))}
    with_saves = [number for number, child in versions.items() if _has_entry(child / "checkpoints", r".*\.ckpt")]
    if with_saves:
        newest = versions[max(with_saves)]
        if len(with_saves) > 1:
            log.warning(
                "%s holds %d of Lightning's runs: using the last, %s", newest.parent, len(with_saves), newest.name
            )
        return newest
    for name, entry in (("checkpoints", r".*\.ckpt"), ("log", r"model_[0-9]+\.(pt|bin)")):
        if name in by_name and _has_entry(by_name[name], entry):
            return by_name[name]
    return None


def _has_entry(folder: AnyPath, pattern: str) -> bool:
    return any(re.fullmatch(pattern, child.name) for child in children_of(folder))
