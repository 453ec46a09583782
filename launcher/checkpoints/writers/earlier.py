"""Recognises what `launch convert` wrote, down to its last file. `--overwrite` deletes nothing else."""

import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoints.formats.mtj_shards import FILES
from launcher.checkpoints.writers.description import DESCRIPTION_FILES
from launcher.config.generation import GENERATION_CONFIG
from launcher.errors import InputError
from launcher.util.atomic_write import start_of

# Other programs write files of the same names. These marks are ours alone: the safetensors library puts no spaces in
# its header, Orbax has other keys, training fills `aux`, and llama.cpp and transformers order their keys otherwise.
_SAFETENSORS = re.compile(rb'.{8}\{"__metadata__": \{"format": "pt"\}, "', re.DOTALL)
_ORBAX_KEYS = ["tree_metadata", "use_ocdbt", "use_zarr3"]
_MTJ_META = re.compile(rb'\{"step": (\d+), "checkpoints": \[\1\], "aux": \{\}\}')
_GENERATION_CONFIG = re.compile(rb'\n  "eos_token_id": [^"]+\n}\n\Z')
_GGUF_ARCHITECTURES = (b"gpt2", b"gptneox")
_MOST_START_BYTES = 16 << 20


def require_earlier_output(output: Path) -> None:
    """Refuses a path that holds anything but an earlier output. An empty file or folder passes: nothing is lost."""
    if output.is_dir():
        stranger = next(_strangers_in(output), None)
        reason = stranger and f"launch did not write {stranger.relative_to(output)}"
    elif output.exists() and not (output.is_file() and _is_our_gguf(start_of(output, _MOST_START_BYTES))):
        reason = "launch did not write it"
    else:
        reason = None
    if reason:
        raise InputError(f"{output} does not hold an earlier output alone: {reason}. Name another, or move it away.")


def _strangers_in(folder: Path) -> Iterator[Path]:
    ours = _our_paths(folder)
    for parent, folders, files in os.walk(folder, onerror=_raise):
        for path in sorted(Path(parent, name) for name in (*files, *folders)):
            name = path.relative_to(folder).as_posix()
            if path.is_dir():
                name += "/"
            if path.is_symlink() or not (ours and re.fullmatch(ours, name)):
                yield path
            elif name == GENERATION_CONFIG and not _GENERATION_CONFIG.search(start_of(path, _MOST_START_BYTES)):
                yield path  # an output need not have one, so its owner may have added it


def _our_paths(folder: Path) -> str | None:
    """A pattern of the paths in the kind of output that this is. Those of folders end in a slash."""
    if not (folder / "config.json").is_file():
        return None
    if _SAFETENSORS.match(start_of(folder / "model.safetensors", _MOST_START_BYTES)):
        weights = r"model\.safetensors"
        if _SAFETENSORS.match(start_of(folder / "adapter_model.safetensors", _MOST_START_BYTES)):
            weights += r"|adapter_model\.safetensors|adapter_config\.json"
    elif arrays := _orbax_arrays(start_of(folder / "_METADATA", _MOST_START_BYTES)):
        weights = rf"_METADATA|({'|'.join(map(re.escape, arrays))})/(\.zarray|\d+(\.0)*)?"
    elif meta := _MTJ_META.fullmatch(start_of(folder / "meta.json", _MOST_START_BYTES)):
        numbers = "|".join(map(str, range(FILES)))
        weights = rf"meta\.json|step_{meta[1].decode()}/(shard_\d+/(({numbers})\.npz)?)?"
    else:
        return None
    return "|".join([weights, *map(re.escape, DESCRIPTION_FILES)])


def _orbax_arrays(content: bytes) -> list[str]:
    try:
        metadata = json.loads(content)
        if list(metadata) != _ORBAX_KEYS or metadata["use_ocdbt"]:
            return []
        return [".".join(each["key"] for each in leaf["key_metadata"]) for leaf in metadata["tree_metadata"].values()]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return []


def _is_our_gguf(start: bytes) -> bool:
    return not start or any(re.match(_gguf_pattern(name), start, re.DOTALL) for name in _GGUF_ARCHITECTURES)


def _gguf_pattern(architecture: bytes) -> bytes:
    """A pattern of the header and the first three keys."""

    def text(value: bytes) -> bytes:
        return re.escape(struct.pack("<Q", len(value)) + value)

    first = text(b"general.architecture") + b".{4}" + text(architecture)
    second = text(b"general.file_type") + b".{8}"
    third = text(architecture + b".block_count")
    return b"GGUF.{20}" + first + second + third


def _raise(error: OSError) -> None:
    raise error
