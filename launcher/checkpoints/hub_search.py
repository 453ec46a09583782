"""Finds the checkpoint in a folder on the hub by the names of its files, since a look inside one downloads it."""

import re

from launcher.checkpoints.containers import USUAL_NAMES, Checkpoint
from launcher.checkpoints.folders import HubFolder
from launcher.checkpoints.formats import gpt_neox_ranks, torch_split
from launcher.checkpoints.formats.llmc import TOKENIZER_FILE
from launcher.checkpoints.formats.table import WEIGHT_SUFFIXES
from launcher.checkpoints.formats.torch_configs import CHARACTER_TABLE
from launcher.checkpoints.training_runs import global_step_of, is_named_as_weights
from launcher.errors import InputError

_SPLIT_PART = re.compile(r"b\d+\.pt")
_DEEPSPEED_FILE = "mp_rank_00_model_states.pt"
_MOST_CHOICES = 4


def checkpoints_on_hub(folder: HubFolder) -> list[Checkpoint]:
    """The folder's checkpoint, or none if there is none or a choice."""
    named = folder.named_file if (folder.named_file or "").endswith(WEIGHT_SUFFIXES) else None
    if named and not folder.first_of(named):
        raise InputError(f"{folder} has no {named}.{choices_in(folder)}")
    if not named and (usual := folder.first_of(*USUAL_NAMES)):
        return [Checkpoint(folder, usual)]
    names = folder.names()
    if any(map(gpt_neox_ranks.is_part, [named] if named else names)):
        return [_deepspeed_step(folder)]
    weights = [named] if named else list(filter(is_named_as_weights, names))
    if torch_split.INDEX in weights:
        folder.fetch(_SPLIT_PART.fullmatch)
        return [Checkpoint(folder, torch_split.INDEX)]
    if len(weights) != 1:
        return []
    folder.fetch(lambda name: name in (TOKENIZER_FILE, CHARACTER_TABLE))  # a file's reader looks for them beside it
    return [Checkpoint(folder, weights[0])]


def _deepspeed_step(folder: HubFolder) -> Checkpoint:
    """A step of gpt-neox or of another user of DeepSpeed, which only the files' content tells apart."""
    step = global_step_of(folder.path)
    if gpt_neox_ranks.recognises(folder.fetch(gpt_neox_ranks.is_part)):
        return Checkpoint(folder, "", gpt_neox_ranks.FORMAT, step)
    return Checkpoint(folder, _DEEPSPEED_FILE, step=step)


def choices_in(folder: HubFolder) -> str:
    """A sentence that names the weights under a folder, or the empty text. An absent one offers its parent's."""
    while folder.path.parts and not folder.paths():
        folder = folder.parent
    choices: dict[str, None] = {}  # an ordered set
    for path in folder.paths():
        subfolder, _, name = path.rpartition("/")
        stands_for_its_folder = name in USUAL_NAMES or name == torch_split.INDEX or gpt_neox_ranks.is_part(name)
        if stands_for_its_folder:
            choices[subfolder] = None
        elif is_named_as_weights(name) and not _SPLIT_PART.fullmatch(name):
            choices[path] = None
    ids = [folder.id_of(choice) for choice in choices]
    more = f" and {len(ids) - _MOST_CHOICES} more" if len(ids) > _MOST_CHOICES else ""
    return f" Name one of these in its place: {', '.join(ids[:_MOST_CHOICES])}{more}." if ids else ""
