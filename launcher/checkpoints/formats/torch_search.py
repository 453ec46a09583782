"""Walks the tree of a torch file."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from launcher.checkpoints.formats.pickles import Placeholder, entries_in

_DEEPEST = 8
_COPIES = ("frozen_param_fragments",)  # DeepSpeed's second copy of the weights that it does not train

Keys = tuple[Any, ...]  # that lead from the top of a file to a value


def containers_in(tree: Any) -> Iterator[tuple[Keys, Any]]:
    """Each dictionary, list, tuple and object that holds anything, once: a pickle may refer to one many times."""
    queue: deque[tuple[Keys, Any]] = deque([((), tree)])
    seen = {id(_contents(tree))}
    while queue:
        keys, value = queue.popleft()
        yield keys, value
        if len(keys) == _DEEPEST:
            continue
        contents = _contents(value)
        for key, child in contents.items() if isinstance(contents, dict) else enumerate(contents):
            inner = _contents(child)
            if inner and id(inner) not in seen and key not in _COPIES:
                seen.add(id(inner))
                queue.append(((*keys, key), child))


def _contents(value: object) -> Any:
    if isinstance(value, Placeholder):
        return entries_in(value)
    return value if isinstance(value, dict | list | tuple) else ()
