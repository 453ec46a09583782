"""Reads a tokenizer's files."""

import contextlib
import io
import json
import logging
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models

from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import Folder, PlainFolder
from launcher.checkpoints.formats import llmc
from launcher.checkpoints.formats.description import BpeTables, TokenBytes
from launcher.checkpoints.formats.torch_configs import CHARACTER_TABLE
from launcher.checkpoints.remote import AnyPath, size_of
from launcher.errors import InputError, LaunchError, Option, brief
from launcher.tokenizer.byte_level import BYTES, byte_level_bpe, from_tables, recovered_tables
from launcher.tokenizer.characters import from_character_table
from launcher.tokenizer.kinds import LIKE_GPT2, MERGES_OF, VOCABULARY_FILES, WORDPIECE_FILE, vocabulary_file
from launcher.tokenizer.sentencepiece import AnyTokenizer, SentencePieceTokenizer
from launcher.tokenizer.settings import (
    END_OF_TEXT,
    MOST_TOKENIZER_BYTES,
    SETTINGS_FILES,
    SPECIAL_ROLES,
    TokenizerSettings,
)
from launcher.tokenizer.wordpiece import from_wordpiece
from launcher.util.heap import trim_heap

log = logging.getLogger(__name__)

_CHAT_TEMPLATE = "chat_template.jinja"
_MORE_CHAT_TEMPLATES = "additional_chat_templates"
_WITH_END_OF_TEXT = ("GPT2", "GPTNeoX", "CodeGen")  # transformers' classes that give it three roles by default
TOKENIZER_FILES = (*VOCABULARY_FILES, *MERGES_OF.values(), *SETTINGS_FILES, _CHAT_TEMPLATE, llmc.TOKENIZER_FILE)


@dataclass(frozen=True)
class SavedTokenizer:
    tokenizer: AnyTokenizer  # with the settings applied
    settings: TokenizerSettings
    folder: Folder  # of the settings

    def special_id(self, role: str) -> int | None:
        text = self.settings.special_token(role)
        index: int | None = self.tokenizer.token_to_id(text) if text else None
        return index

    def special_tokens(self, end_tokens: Sequence[int]) -> dict[str, str]:
        """The text of each special token that has a role, such as `eos_token`, for a model with these end tokens."""
        defaults = {}
        if end_tokens:
            defaults["eos_token"] = self.tokenizer.id_to_token(end_tokens[0])
        kind = str(self.settings.values.get("tokenizer_class") or "GPT2")
        if kind.startswith(_WITH_END_OF_TEXT) and self.tokenizer.token_to_id(END_OF_TEXT) is not None:
            defaults = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
        settings = self.settings.with_defaults(defaults)
        texts = {role: settings.special_token(role) for role in SPECIAL_ROLES}
        return {role: text for role, text in texts.items() if text}

    def chat_template(self) -> Any:
        """The chat template as tokenizer_config.json has it: text, a list of named ones, or None. Files win."""
        templates = {}
        if self.folder.first_of(_CHAT_TEMPLATE):
            templates["default"] = _text(self.folder.file(_CHAT_TEMPLATE))
        if isinstance(self.folder, PlainFolder) and (more := self.folder.path / _MORE_CHAT_TEMPLATES).is_dir():
            files = (path for path in more.iterdir() if path.suffix == ".jinja")
            templates |= {path.name.removesuffix(".jinja"): _text(path) for path in files}
        if templates.keys() - {"default"}:
            return [{"name": name, "template": text} for name, text in sorted(templates.items())]
        return templates.get("default") or self.settings.values.get("chat_template")


def tokenizer_in(folder: Folder, settings_folder: Folder | None = None) -> SavedTokenizer | None:
    name = vocabulary_file(folder)
    return read_tokenizer(folder, name, settings_folder) if name else None


def read_tokenizer(
    folder: Folder, name: str, settings_folder: Folder | None = None, merges: AnyPath | None = None
) -> SavedTokenizer:
    """The tokenizer in a file. Its settings are by default those beside it, if it has one of transformers' names.

    With `merges`, the file is a vocabulary of any name.
    """
    path = folder.file(name)
    beside = settings_folder or folder
    has_settings = settings_folder or (name in VOCABULARY_FILES and name != CHARACTER_TABLE)
    settings = TokenizerSettings.read(beside) if has_settings else TokenizerSettings()
    with _unreadable_explained(path):
        if name.endswith(".model"):
            pieces = SentencePieceTokenizer(_content(path), settings)
            return SavedTokenizer(pieces, pieces.settings, beside)
        if merges or name in MERGES_OF:
            tokenizer = _from_vocabulary(folder, path, settings, merges)
        elif name == WORDPIECE_FILE:
            tokenizer, settings = from_wordpiece(_text(path), settings)
        elif name.endswith(".pkl"):
            tokenizer = from_character_table(_content(path))
        elif name == llmc.TOKENIZER_FILE:
            tokenizer = from_tables(recovered_tables(llmc.read_tokens(path)))
        else:
            tokenizer = Tokenizer.from_str(_text(path))
    _configure(tokenizer, path, settings)
    trim_heap()  # of the parsed JSON
    return SavedTokenizer(tokenizer, settings, beside)


def carried_tokenizer(checkpoint: Checkpoint) -> SavedTokenizer | None:
    """The tokenizer that is inside a weight file, or that the file points to. None if it has none that is whole."""
    description = checkpoint.description
    if description is None or description.tokenizer is None:
        return None
    stored = description.tokenizer
    if isinstance(stored, TokenBytes):
        try:
            stored = recovered_tables(stored)
        except ValueError as error:
            log.warning("the vocabulary of %s has no merges, and they cannot be worked out: %s", checkpoint, error)
            return None
    if not isinstance(stored, BpeTables):
        return read_tokenizer(PlainFolder(stored.parent), stored.name)
    settings = TokenizerSettings(stored.settings, files=("its own settings",))
    with _unreadable_explained(f"the vocabulary of {checkpoint}"):
        tokenizer = from_tables(stored)
    _configure(tokenizer, checkpoint, settings)
    return SavedTokenizer(tokenizer, settings, checkpoint.folder)


@contextlib.contextmanager
def _unreadable_explained(subject: object) -> Iterator[None]:
    try:
        yield
    except (LaunchError, MemoryError):
        raise
    except Exception as error:  # tokenizers raises the bare class
        cause = str(error)[:300]
        raise InputError(
            f"{subject} is not a tokenizer that can be read ({cause}). Give one with ", Option("tokenizer"), "."
        ) from None


def _configure(tokenizer: Tokenizer, path: object, settings: TokenizerSettings) -> None:
    # A fine-tune's file often keeps the training run's settings, which would cut, pad or vary prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    try:
        settings.apply(tokenizer)
    except (ValueError, TypeError, LookupError, AttributeError) as error:  # a value of the wrong form
        problem = error.parts if isinstance(error, LaunchError) else (str(error).rstrip("."), ".")
        raise InputError(
            f"{path} cannot be used with {', '.join(settings.files)}: ",
            *problem,
            " Correct that, or give another tokenizer with ",
            Option("tokenizer"),
            ".",
        ) from None


def count_real_tokens(tokenizer: AnyTokenizer) -> int:
    """The number of tokens before the padding. GPT-J's tokenizer names its padding rows, which were never trained."""
    count: int = tokenizer.get_vocab_size()
    while count and (tokenizer.id_to_token(count - 1) or "").startswith("<|extratoken_"):
        count -= 1
    return count


def _from_vocabulary(
    folder: Folder, path: AnyPath, settings: TokenizerSettings, merges_file: AnyPath | None
) -> Tokenizer:
    kind = settings.values.get("tokenizer_class") or "GPT2"
    if not kind.startswith(LIKE_GPT2):
        raise InputError(
            f"{path} belongs to a {brief(kind)}, which launch reads only as a tokenizer.json. Load it with "
            "transformers' AutoTokenizer, and save it again."
        )
    vocabulary = json.loads(_text(path))
    merges_file = merges_file or folder.file(MERGES_OF[path.name])
    lines = _text(merges_file).split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    if lost := _first_unmade_token(vocabulary, merges, settings.added_texts()):
        raise InputError(
            f"{merges_file} is cut short, or is another tokenizer's: none of its {len(merges):,} merges makes "
            f"{brief(lost)}, token {vocabulary[lost]} of {path.name}. Copy or download it again."
        )
    return byte_level_bpe(vocabulary, merges)


def _first_unmade_token(vocabulary: dict[str, int], merges: list[tuple[str, str]], added: Container[str]) -> str | None:
    """A token that a lost merge would have made: one that no merge gives, though it joins two that can be had.

    Marks such as <pad> do not, and words that were appended after the end token were never learnt.
    """
    made = {token for token in vocabulary if len(token) == 1} | set(map("".join, merges))
    end = vocabulary.get(END_OF_TEXT, 0)
    for token in sorted(vocabulary.keys() - made, key=vocabulary.__getitem__):
        was_appended = end >= BYTES and vocabulary[token] >= end
        if token in added or was_appended:
            continue
        if any(token[:cut] in made and token[cut:] in made for cut in range(1, min(len(token), BYTES))):
            return token
    return None


def _require_small(path: AnyPath) -> None:
    if size_of(path) > MOST_TOKENIZER_BYTES:
        raise InputError(f"{path} is over the limit of {MOST_TOKENIZER_BYTES >> 20} MiB. Is it the right file?")


def _content(path: AnyPath) -> bytes:
    _require_small(path)
    with path.open("rb") as file:
        return file.read()


def _text(path: AnyPath) -> str:
    _require_small(path)
    with io.TextIOWrapper(path.open("rb"), "utf-8-sig") as file:
        try:
            return file.read()
        except UnicodeError:
            raise InputError(f"{path} is cut short, or is not text. Copy or download it again.") from None
