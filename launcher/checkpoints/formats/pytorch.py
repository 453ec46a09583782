"""PyTorch's files: a state dict alone, or anywhere among what a training loop saved with it."""

from collections.abc import Mapping
from typing import Any

from launcher.checkpoints.formats import torch_split
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.description import Description
from launcher.checkpoints.formats.pickles import Placeholder, entries_in
from launcher.checkpoints.formats.torch_configs import description_in
from launcher.checkpoints.formats.torch_file import is_torch_file, read_tree
from launcher.checkpoints.formats.torch_search import Keys, containers_in
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

_EMBEDDINGS = ("wte.weight", "embed_in.weight")


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return is_torch_file(start)


def read_headers(file: PinnedFile, files: PinnedFiles) -> dict[str, Tensor]:
    tree = read_tree(file)
    if torch_split.is_index(tree):
        return torch_split.read_split(file, tree, files)
    _refuse_partitions(file, entries_in(tree))
    return weights_in(file, tree)


def describe(file: PinnedFile) -> Description | None:
    return description_in(file.path, read_tree(file))


def _refuse_partitions(file: PinnedFile, top: Mapping[Any, Any]) -> None:
    """Refuses a file of DeepSpeed's that has only a part of each weight, or none."""
    name = file.path.name
    zero = entries_in(entries_in(top.get("ds_config")).get("zero_optimization"))
    if zero.get("stage") == 3 or "zero_pp_rank_" in name:
        raise InputError(
            f"{file} holds no whole weights: DeepSpeed's ZeRO 3 spreads them over the ranks' optimiser files. Gather "
            "them with the run's own script, `python zero_to_fp32.py . OUTPUT`, and give that output. Under ZeRO 1 or "
            "2, give mp_rank_00_model_states.pt."
        )
    has_second_rank = name.startswith("mp_rank_") and (file.path.parent / "mp_rank_01_model_states.pt").is_file()
    if has_second_rank or top.get("mp_world_size") not in (None, 1):
        raise InputError(
            f"{file} holds one rank's part of a model that DeepSpeed split by tensor parallelism, and nothing says how "
            "each matrix was cut. Merge the ranks with the code that trained it, and save the whole state_dict()."
        )


def weights_in(file: PinnedFile, tree: Any) -> dict[str, Tensor]:
    """The one state dict in a file. It is known by its embedding, unless it is the whole file, as a shard is."""
    found = [(keys, entries_in(value)) for keys, value in containers_in(tree) if _has_embedding(entries_in(value))]
    if len(found) > 1:
        first, second = (_subscripts(keys) for keys, _ in found[:2])
        raise InputError(
            f"{file} holds {len(found)} sets of weights, such as checkpoint{first} and checkpoint{second}, and nothing "
            f"says which is meant. Save that one alone, as with torch.save(checkpoint{second}, 'pytorch_model.bin')."
        )
    state = found[0][1] if found else entries_in(tree)
    tensors = {name: value for name, value in state.items() if isinstance(name, str) and isinstance(value, Tensor)}
    for name, value in state.items():
        is_of_a_module = isinstance(name, str) and "." in name and not name.endswith("._extra_state")
        is_plain_rows = isinstance(value, str) and value == "row"  # older bitsandbytes' weight_format
        if is_of_a_module and name not in tensors and not is_plain_rows:
            raise InputError(
                f"{brief(name)} in {file} is {_kind(value)}, not a plain tensor. Save the model's weights as floats."
            )
    if not tensors:
        held = f"the keys {brief(list(state))}" if isinstance(tree, dict) else _kind(tree)
        raise InputError(
            f"{file} holds {held}, and no state dict with a tensor named wte.weight. If it holds a whole model, load "
            "it with torch and save its state_dict()."
        )
    return tensors


def _has_embedding(entries: Mapping[Any, Any]) -> bool:
    names = (name for name, value in entries.items() if isinstance(name, str) and isinstance(value, Tensor))
    return any(name.endswith(_EMBEDDINGS) for name in names)


def _subscripts(keys: Keys) -> str:
    return "".join(f"[{brief(key)}]" for key in keys)


def _kind(value: object) -> str:
    return f"a pickled {brief(value.name)}" if isinstance(value, Placeholder) else f"a {type(value).__name__}"


FORMAT = FileFormat(
    recognises,
    read_headers,
    usual_names=("pytorch_model.bin",),
    suffixes=(".bin", ".pt", ".pth", ".ckpt", ".tar"),
    describe=describe,
)
