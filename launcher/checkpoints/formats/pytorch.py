"""PyTorch's files: a state dict alone, or anywhere among what a training loop saved with it."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.pickles import Placeholder, entries_in
from launcher.checkpoints.formats.torch_file import is_torch_file, read_tree
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

_EMBEDDINGS = ("wte.weight", "embed_in.weight")
_DEEPEST = 8  # levels at which a state dict is looked for
_COPIES = ("frozen_param_fragments",)  # DeepSpeed's second copy of the weights that it does not train

Keys = tuple[Any, ...]  # that lead from the top of a file to a value


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return is_torch_file(start)


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    return weights_in(file, read_tree(file))


def weights_in(file: PinnedFile, tree: Any) -> dict[str, Tensor]:
    """The one state dict in a file. It is known by its embedding, unless it is the whole file, as a shard is."""
    found = [(keys, entries) for keys, entries in _mappings(tree) if _has_embedding(entries)]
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


def _mappings(tree: Any) -> Iterator[tuple[Keys, Mapping[Any, Any]]]:
    """Each dictionary in a tree, once: a pickle may refer to one value any number of times."""
    queue: deque[tuple[Keys, Any]] = deque([((), tree)])
    seen = set()
    while queue:
        keys, value = queue.popleft()
        container = entries_in(value) if isinstance(value, Placeholder) else value
        if not container or id(container) in seen:
            continue
        seen.add(id(container))
        if isinstance(container, dict):
            yield keys, container
        if len(keys) < _DEEPEST:
            queue.extend(((*keys, key), child) for key, child in _branches(container))


def _branches(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, dict | list | tuple):
        for key, child in container.items() if isinstance(container, dict) else enumerate(container):
            if isinstance(child, dict | list | tuple | Placeholder) and child and key not in _COPIES:
                yield key, child


def _has_embedding(entries: Mapping[Any, Any]) -> bool:
    names = (name for name, value in entries.items() if isinstance(name, str) and isinstance(value, Tensor))
    return any(name.endswith(_EMBEDDINGS) for name in names)


def _subscripts(keys: Keys) -> str:
    return "".join(f"[{brief(key)}]" for key in keys)


def _kind(value: object) -> str:
    return f"a pickled {brief(value.name)}" if isinstance(value, Placeholder) else f"a {type(value).__name__}"


FORMAT = FileFormat(recognises, read_headers, usual_names=("pytorch_model.bin",), suffixes=(".bin", ".pt", ".pth"))
