"""Reads a tokenizer's files."""

import io
import json
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from launcher.checkpoints.folders import Folder
from launcher.checkpoints.remote import AnyPath, size_of
from launcher.config.files import MOST_CONFIG_BYTES, read_mapping
from launcher.errors import InputError, LaunchError, brief

END_OF_TEXT = "<|endoftext|>"
_MOST_FILE_BYTES = 128 << 20
_MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}


def tokenizer_in(folder: Folder) -> Tokenizer | None:
    name = folder.first_of("tokenizer.json", *_MERGES_OF)
    return read_tokenizer(folder, name) if name else None


def read_tokenizer(folder: Folder, name: str) -> Tokenizer:
    path = folder.file(name)
    try:
        tokenizer = _from_vocabulary(folder, path) if name in _MERGES_OF else Tokenizer.from_str(_text(path))
    except LaunchError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(f"{path} is not a tokenizer that can be read ({error}). Give one with --tokenizer.") from None
    # A fine-tune's file often keeps the training run's settings, which would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def count_real_tokens(tokenizer: Tokenizer) -> int:
    """Ids from here on are padding. GPT-J's tokenizer names its padding rows, but they were never trained."""
    count: int = tokenizer.get_vocab_size()
    while count and (tokenizer.id_to_token(count - 1) or "").startswith("<|extratoken_"):
        count -= 1
    return count


def _from_vocabulary(folder: Folder, vocabulary: AnyPath) -> Tokenizer:
    def optional(name: str) -> dict[str, Any]:
        return read_mapping(folder.file(name), MOST_CONFIG_BYTES) if folder.first_of(name) else {}

    settings = optional("tokenizer_config.json")
    lines = _text(folder.file(_MERGES_OF[vocabulary.name])).split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    tokenizer = Tokenizer(models.BPE(json.loads(_text(vocabulary)), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    added = {index: AddedToken(token) for token, index in optional("added_tokens.json").items()}
    for index, entry in settings.get("added_tokens_decoder", {}).items():
        added[int(index)] = AddedToken(**entry)
    if (end := tokenizer.token_to_id(END_OF_TEXT)) is not None:
        added.setdefault(end, AddedToken(END_OF_TEXT, special=True))
    for index, token in sorted(added.items()):
        tokenizer.add_tokens([token])
        if tokenizer.token_to_id(token.content) != index:
            raise ValueError(f"the added token {brief(token.content)} cannot have the id {index}")
    return tokenizer


def _text(path: AnyPath) -> str:
    if size_of(path) > _MOST_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {_MOST_FILE_BYTES >> 20} MiB. Is it the right file?")
    with io.TextIOWrapper(path.open("rb"), "utf-8-sig") as file:
        return file.read()


def token_bytes(token: str) -> bytes:
    """What an entry of a byte-level vocabulary stands for. Bytes that do not print are spelt from U+0100 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    return token.translate(dict(enumerate(unprintable, 256))).encode("latin-1", "backslashreplace")
