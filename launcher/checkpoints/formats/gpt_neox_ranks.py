"""gpt-neox's step folders: a file for each layer and model-parallel rank, or with no pipeline one for each rank.

The files tell the two apart, and give the number of ranks. A config's pipe_parallel_size of 1 has meant either.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from launcher.checkpoints.formats.base import FolderFormat
from launcher.checkpoints.formats.damage import damage_explained
from launcher.checkpoints.formats.pickles import entries_in
from launcher.checkpoints.formats.torch_file import is_torch_file, read_tree
from launcher.checkpoints.layouts.gpt_neox_ranks import FIRST_BLOCK, stored_name
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles, parsed_once
from launcher.checkpoints.remote import AnyPath, children_of
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

_LAYER_FILE = re.compile(r"layer_(\d{1,9})-model_(\d{1,9})-model_states\.pt")
_RANK_FILE = re.compile(r"mp_rank_(\d{1,9})_model_states\.pt")
_SEQUENTIAL_KEY = re.compile(r"(?:module\.)?sequential\.(\d{1,9})\.(.+)")
_FINAL_NORM = "norm.weight"

Rank = dict[tuple[int, str], Tensor]  # one rank's tensors, by the index of their layer and their name in it


def is_part(name: str) -> bool:
    return bool(_LAYER_FILE.fullmatch(name) or _RANK_FILE.fullmatch(name))


def recognises(step: AnyPath) -> bool:
    """Other programs that use DeepSpeed write mp_rank files too, with other names inside."""
    if _matching(step, _LAYER_FILE):
        return True
    rank_files = _matching(step, _RANK_FILE)
    if not rank_files:
        return False
    try:
        module = _module(_tree(rank_files[0], PinnedFiles()))
    except InputError:
        return (step / "configs").is_dir()  # only gpt-neox writes that. Either reader will name the damage.
    return any(_SEQUENTIAL_KEY.fullmatch(str(key)) for key in module)


def read_headers(step: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    layer_files = _matching(step, _LAYER_FILE)
    ranks = _pipelined(layer_files, files) if layer_files else _sequential(step, files)
    _require_every_part(step, ranks, is_pipelined=bool(layer_files))
    return {
        stored_name(index, name, number): tensor
        for number, rank in sorted(ranks.items())
        for (index, name), tensor in rank.items()
    }


def read_heads(step: AnyPath, files: PinnedFiles) -> int | None:
    """The number of heads among the arguments that the run saved, or None if there are none."""
    rank_files = _matching(step, _RANK_FILE)
    if not rank_files:
        return None
    arguments = entries_in(_tree(rank_files[0], files)).get("args")
    heads = entries_in(arguments).get("num_attention_heads")
    return heads if isinstance(heads, int) else None


def _matching(step: AnyPath, pattern: re.Pattern[str]) -> list[AnyPath]:
    return [path for path in children_of(step) if pattern.fullmatch(path.name)]


def _numbers(path: AnyPath) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def _tree(path: AnyPath, files: PinnedFiles) -> Any:
    with damage_explained(path):
        return _checked_tree(files[path])


@parsed_once
def _checked_tree(file: PinnedFile) -> Any:
    with file.open() as opened:
        start = opened.read(32)
    if not is_torch_file(start):
        raise InputError(
            f"{file} is not a PyTorch file: it starts with {brief(start)}. Copy or download it again, with "
            "`git lfs pull` if it is in a repository."
        )
    return read_tree(file)


def _module(tree: Any) -> Mapping[Any, Any]:
    return entries_in(entries_in(tree).get("module"))


def _pipelined(layer_files: list[AnyPath], files: PinnedFiles) -> dict[int, Rank]:
    ranks: dict[int, Rank] = defaultdict(dict)
    for path in layer_files:
        index, number = _numbers(path)
        for name, value in entries_in(_tree(path, files)).items():
            if isinstance(value, Tensor):
                ranks[number][index, str(name)] = value
    return ranks


def _sequential(step: AnyPath, files: PinnedFiles) -> dict[int, Rank]:
    ranks: dict[int, Rank] = defaultdict(dict)
    for path in _matching(step, _RANK_FILE):
        (number,) = _numbers(path)
        for name, value in _module(_tree(path, files)).items():
            if not isinstance(value, Tensor):
                continue
            key = _SEQUENTIAL_KEY.fullmatch(str(name))
            if key is None:
                raise InputError(f"{path} has {brief(name)}, which is in none of gpt-neox's layers.")
            ranks[number][int(key[1]), key[2]] = value
    return ranks


def _require_every_part(step: AnyPath, ranks: dict[int, Rank], *, is_pipelined: bool) -> None:
    """Refuses a save that is unfinished, partly copied, or mixed with another."""

    def file_of(index: int, number: int) -> AnyPath:
        if is_pipelined:
            return step / f"layer_{index:02}-model_{number:02}-model_states.pt"
        return step / f"mp_rank_{number:02}_model_states.pt"

    keys = {key for rank in ranks.values() for key in rank}
    final_norm = next((index for index, name in keys if name == _FINAL_NORM), None)
    if final_norm is None:
        raise InputError(f"{step} lacks its last layers, with the final norm. Copy or download the checkpoint again.")
    for number in range(_count_ranks(ranks)):
        rank = ranks.get(number, {})
        present = {index for index, _ in rank}
        blocks = range(FIRST_BLOCK, final_norm - 1)  # the layers on either side of them have no weights
        for needed in ([0], blocks, sorted(index for index, _ in keys)):
            index = next((index for index in needed if index not in present), None)
            if index is not None:
                raise InputError(f"{file_of(index, number)} is missing. Copy or download the checkpoint again.")
        for key in sorted(keys):
            if key not in rank or (rank[key].shape, rank[key].dtype) != (ranks[0][key].shape, ranks[0][key].dtype):
                raise InputError(f"{file_of(key[0], number)} does not match the other ranks: it is of another save.")


def _count_ranks(ranks: dict[int, Rank]) -> int:
    """How many ranks there were. A rank's share of the attention shows it even if the last ones' files are lost."""
    present = max(ranks) + 1
    share = ranks[min(ranks)].get((FIRST_BLOCK, "attention.dense.weight"))
    if share is None or len(share.shape) != 2 or not share.nbytes:
        return present
    width, own_width = share.shape
    return max(present, width // own_width)


FORMAT = FolderFormat(recognises, read_headers, read_heads=read_heads, is_part=is_part)
