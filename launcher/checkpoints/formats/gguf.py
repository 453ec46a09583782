"""GGUF. Its library's reader maps only local files, and follows whatever counts they claim."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.cursor import Cursor
from launcher.checkpoints.formats.damage import require, require_few
from launcher.checkpoints.formats.description import MOST_TOKENS, BpeTables, Description
from launcher.checkpoints.formats.ggml_blocks import ggml_tensor
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles, parsed_once
from launcher.checkpoints.tensor import Tensor
from launcher.config.embedded import embedded_config
from launcher.config.fields import Fields
from launcher.config.huggingface import rotary_share
from launcher.errors import InputError, brief
from launcher.util.sizes import round_up

log = logging.getLogger(__name__)

_MAGIC = b"GGUF"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_MOST_ITEMS = 4 * MOST_TOKENS  # of all arrays together: tokens, their types and scores, and merges
# By architecture: GGUF's keys, each with transformers'.
_SIZES = {
    "gpt2": {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
    "gptneox": {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.layer_norm_epsilon": "layer_norm_eps",
        "use_parallel_residual": "use_parallel_residual",
    },
}
# What llama.cpp fixes in code. It has only the tanh GELU.
_ASSUMED = {"gpt2": {"model_type": "gpt2"}, "gptneox": {"model_type": "gpt_neox", "hidden_act": "gelu_new"}}
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_SPECIAL_TOKENS = {
    "bos_token_id": "bos_token",
    "eos_token_id": "eos_token",
    "unknown_token_id": "unk_token",
    "seperator_token_id": "sep_token",  # GGUF's spelling
    "padding_token_id": "pad_token",
    "mask_token_id": "mask_token",
}
_END_TOKENS = ("eos_token_id", "eot_token_id", "eom_token_id")
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5


@dataclass(frozen=True)
class _Header:
    metadata: dict[str, Any]
    entries: list[tuple[str, tuple[int, ...], int, int]]  # as `_read_entry` gives them
    size: int


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start.startswith(_MAGIC)


@parsed_once
def _read_header(file: PinnedFile) -> _Header:
    with file.open() as opened:
        cursor = Cursor(opened, file.size)
        count, metadata = _read_metadata(file, cursor)
        entries = [_read_entry(cursor) for _ in range(count)]
    return _Header(metadata, entries, cursor.position)


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    header = _read_header(file)
    alignment = header.metadata.get("general.alignment", 32)
    require(type(alignment) is int and alignment > 0, "its alignment is not a count")
    data_start = round_up(header.size, alignment)
    tensors: dict[str, Tensor] = {}
    for name, shape, kind, offset in header.entries:
        require(name not in tensors, "it has one tensor twice")
        tensors[name], length = ggml_tensor(file, data_start + offset, shape, kind)
        require(data_start + offset + length <= file.size, "it ends before its tensors do")
    return tensors


def describe(file: PinnedFile) -> Description:
    metadata = _read_header(file).metadata
    architecture = metadata["general.architecture"]
    prefix = "tokenizer.ggml."
    of_tokens = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    values = _model_values(metadata, architecture)
    values["vocab_size"] = len(of_tokens.get("tokens", ())) or metadata.get(f"{architecture}.vocab_size")
    if ends := [of_tokens[key] for key in _END_TOKENS if key in of_tokens]:
        values["eos_token_id"] = ends
    config = embedded_config(file.path, "gguf", values, **_ASSUMED[architecture])
    generation = {ours: metadata[key] for key, ours in _SAMPLING.items() if key in metadata}
    tokenizer = _tokenizer(file, of_tokens, metadata.get("tokenizer.chat_template"))
    return Description(replace(config, generation=generation), tokenizer)


def _model_values(metadata: dict[str, Any], architecture: str) -> dict[str, Any]:
    """The model's sizes and settings, by transformers' keys."""
    values = {}
    for key, ours in _SIZES[architecture].items():
        require(f"{architecture}.{key}" in metadata, f"it has no {architecture}.{key}")
        values[ours] = metadata[f"{architecture}.{key}"]
    if architecture == "gptneox":
        head_dim = values["hidden_size"] // max(1, values["num_attention_heads"])
        dims = metadata.get("gptneox.rope.dimension_count", head_dim)
        values["rotary_pct"] = rotary_share(dims, max(1, head_dim))
        values["rotary_emb_base"] = metadata.get("gptneox.rope.freq_base")
        scaling = metadata.get("gptneox.rope.scaling.type", "none")
        values["rope_scaling"] = None if scaling == "none" else {"type": scaling}
    return values


def _tokenizer(file: PinnedFile, values: dict[str, Any], chat_template: object) -> BpeTables | None:
    if not values.get("tokens"):
        return None
    kind = (values.get("model"), values.get("pre", "default"))
    if kind not in (("gpt2", "gpt-2"), ("gpt2", "default"), ("gpt2", "olmo")):  # the last is GPT-NeoX's
        log.warning("the tokenizer inside %s is not read, since it is unlike GPT-2's: it is %s", file, brief(kind))
        return None
    tokens = list(values["tokens"])
    merges = values.get("merges", ())
    require(all(isinstance(text, str) for text in (*tokens, *merges)), "its tokens are not text")
    types = values.get("token_type") or [1] * len(tokens)
    require(len(types) == len(tokens), "its tokens and their types differ in number")
    while tokens and types[len(tokens) - 1] == _UNUSED:  # the embedding's padding
        tokens.pop()
    added = {index: kind == _CONTROL for index, kind in enumerate(types) if kind in (_CONTROL, _USER_DEFINED)}
    settings: dict[str, Any] = {"add_bos_token": Fields(values).flag("add_bos_token", False)}
    for key, role in _SPECIAL_TOKENS.items():
        index = values.get(key)
        if type(index) is int and 0 <= index < len(tokens):
            settings[role] = tokens[index]
    if isinstance(chat_template, str):
        settings["chat_template"] = chat_template
    return BpeTables(tokens, merges, added, settings)


def _read_metadata(file: PinnedFile, cursor: Cursor) -> tuple[int, dict[str, Any]]:
    """The number of tensors, and the keys and values."""
    cursor.read(len(_MAGIC))
    version = cursor.number("I")
    if version not in (2, 3):
        raise InputError(
            f"{file} is GGUF of version {version}, or big-endian, and launch reads little-endian versions 2 and 3. Use "
            "the checkpoint that it came from."
        )
    tensor_count, key_count = cursor.numbers("Q", 2)
    require_few(max(tensor_count, key_count))
    metadata: dict[str, Any] = {}
    items = 0
    for _ in range(key_count):
        key = _read_value(cursor, _STRING)
        kind = cursor.number("I")
        if kind == _ARRAY:
            kind = cursor.number("I")
            count = cursor.number("Q")
            items += count
            require(count <= MOST_TOKENS and items <= _MOST_ITEMS, f"it has an array of over {MOST_TOKENS:,} entries")
            metadata[key] = _read_array(cursor, kind, count)
        else:
            metadata[key] = _read_value(cursor, kind)
    architecture = metadata.get("general.architecture")
    if architecture not in tuple(_SIZES):
        raise InputError(
            f"{file} has the architecture {brief(architecture)}, and launch reads only 'gpt2' and 'gptneox' from GGUF. "
            "Use the checkpoint that it came from."
        )
    return tensor_count, metadata


def _read_array(cursor: Cursor, kind: int, count: int) -> list[Any]:
    if kind in _NUMBERS:
        return list(cursor.numbers(_NUMBERS[kind], count))
    return [_read_value(cursor, kind) for _ in range(count)]


def _read_value(cursor: Cursor, kind: int) -> Any:
    if kind == _STRING:
        return cursor.read(cursor.number("Q")).decode()
    require(kind in _NUMBERS, f"it has a value of the type {kind}")
    value = cursor.number(_NUMBERS[kind])
    # 1e-05 comes back from float32 as 9.9999997e-06, which would differ from a config's.
    return float(f"{value:.7g}") if _NUMBERS[kind] == "f" else value


def _read_entry(cursor: Cursor) -> tuple[str, tuple[int, ...], int, int]:
    """A tensor's name, shape, type, and offset from the start of the data."""
    name = _read_value(cursor, _STRING)
    rank = cursor.number("I")
    require(1 <= rank <= 4, "a tensor's axes are wrong")
    shape = cursor.numbers("Q", rank)[::-1]
    kind = cursor.number("I")
    offset = cursor.number("Q")
    return name, shape, kind, offset


FORMAT = FileFormat(recognises, read_headers, suffixes=(".gguf",), describe=describe)
