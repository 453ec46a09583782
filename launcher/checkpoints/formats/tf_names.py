"""How TensorFlow names a bundle: by a prefix that its files share, and in a `checkpoint` file beside them."""

import re

from launcher.checkpoints.formats.tf_bundle import SUFFIX
from launcher.checkpoints.remote import AnyPath

POINTER = "checkpoint"
_PART = re.compile(r"(.+)\.(?:index|meta|data-\d{5}-of-\d{5})")


def index_of(name: str) -> str | None:
    """The name of the index that goes with any file of a bundle, or None for another file."""
    part = _PART.fullmatch(name)
    return part[1] + SUFFIX if part else None


def step_of(index: str) -> int | None:
    """The training step in an index's name, or None."""
    match = re.fullmatch(r".*-([0-9]{1,18})", index.removesuffix(SUFFIX))
    return int(match[1]) if match else None


def indices_in(folder: AnyPath, names: list[str]) -> list[str]:
    """The index of each bundle in a folder. One that has lost a file still counts, so that the error names it."""
    parts = [name for name in names if ".ckpt" in name or ".data-" in name]
    indices = {index for name in parts if (index := index_of(name))}
    return sorted(indices, key=lambda index: index.removesuffix(SUFFIX)) or _pointed_index(folder)


def pointed_path(folder: AnyPath) -> str | None:
    """The path that the folder's `checkpoint` file names, or None."""
    if not (folder / POINTER).is_file():
        return None
    with (folder / POINTER).open("rb") as pointer:
        match = re.search(rb'^model_checkpoint_path: *"(.*)"', pointer.read(4096), re.MULTILINE)
    return match[1].decode(errors="replace") if match else None


def _pointed_index(folder: AnyPath) -> list[str]:
    """The index that the pointer names, for a web server that lists nothing. Its folder is another machine's."""
    match = re.fullmatch(r"(?:.*[/\\])?([\w.-]+)", pointed_path(folder) or "", re.ASCII)
    if match and (folder / (match[1] + SUFFIX)).is_file():
        return [match[1] + SUFFIX]
    return []
