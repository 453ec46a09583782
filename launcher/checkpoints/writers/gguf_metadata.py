"""What a GGUF file says beside its tensors' shapes: the tokenizer, and the model's settings for generating."""

import json
import logging
from typing import Any

from tokenizers import Tokenizer

from launcher.checkpoints.writers.export import Export
from launcher.errors import InputError
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.sentencepiece import AnyTokenizer
from launcher.tokenizer.settings import END_OF_TEXT, start_tokens

log = logging.getLogger(__name__)

_END_ROLES = ("eos", "eot", "eom")  # llama.cpp stops at each
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


def check(export: Export) -> None:
    if export.saved_tokenizer is None:
        log.warning("there is no tokenizer, so llama.cpp will take only token ids. Name one with --tokenizer")
    elif not _is_like_gpt2(export.saved_tokenizer.tokenizer):
        raise InputError("llama.cpp needs a byte-level BPE tokenizer that adds no space, and this is another kind.")
    own = export.generation_config
    lost = [*own.uncomputed_keys(), *(name for name in own.defaults().taken({}) if name not in _SAMPLING)]
    lost += [f"the end token {token}" for token in export.end_tokens[len(_END_ROLES) :]]
    if lost:
        log.warning("GGUF has no place for %s: give llama.cpp its own options for that", ", ".join(lost))


def add(writer: Any, export: Export) -> None:
    if export.saved_tokenizer is None:
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(export.spec.vocab_size)
    else:
        assert isinstance(export.saved_tokenizer.tokenizer, Tokenizer)  # as `check` found
        _add_vocabulary(writer, export.saved_tokenizer.tokenizer, export.spec.vocab_size)
        _add_special_tokens(writer, export.saved_tokenizer, export)
    options = export.generation_config.defaults().options
    for option, gguf_name in _SAMPLING.items():
        if option in options:
            add_value = getattr(writer, f"add_sampling_{gguf_name}")
            add_value(options[option])
    if "repetition_penalty" in options:  # it would look at only the last 64 tokens
        writer.add_sampling_penalty_last_n(export.spec.context)


def _is_like_gpt2(tokenizer: AnyTokenizer) -> bool:
    if not isinstance(tokenizer, Tokenizer):
        return False
    description = json.loads(tokenizer.to_str())
    splitter = description["pre_tokenizer"] or {}
    return (
        description["model"]["type"] == "BPE"
        and splitter.get("type") == "ByteLevel"
        and not splitter["add_prefix_space"]
        and len(start_tokens(tokenizer)) <= 1
    )


def _add_vocabulary(writer: Any, tokenizer: Tokenizer, size: int) -> None:
    """Adds the tokens and merges. llama.cpp needs a token for every row of the embedding."""
    from gguf import TokenType

    description = json.loads(tokenizer.to_str())
    tokens = [tokenizer.id_to_token(index) for index in range(size)]
    added = {
        each["id"]: TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        for each in description["added_tokens"]
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([f"[PAD{index}]" if token is None else token for index, token in enumerate(tokens)])
    writer.add_token_types(
        [
            TokenType.UNUSED if token is None else added.get(index, TokenType.NORMAL)
            for index, token in enumerate(tokens)
        ]
    )
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


def _add_special_tokens(writer: Any, saved: SavedTokenizer, export: Export) -> None:
    added = start_tokens(saved.tokenizer)
    starts = (*added, saved.special_id("bos_token"), saved.tokenizer.token_to_id(END_OF_TEXT), *export.end_tokens)
    ids = {role: saved.special_id(f"{role}_token") for role in ("unk", "sep", "pad", "mask")}
    ids["bos"] = next((token for token in starts if token is not None), None)
    ids |= zip(_END_ROLES, export.end_tokens, strict=False)
    for role, index in ids.items():
        if index is not None and index < export.spec.vocab_size:
            getattr(writer, f"add_{role}_token_id")(index)
    writer.add_add_bos_token(bool(added))
    if template := saved.chat_template():
        writer.add_chat_template(template)
