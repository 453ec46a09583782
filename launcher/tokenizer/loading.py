"""Reads a tokenizer's files."""

import io
import json
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from launcher.checkpoints.folders import Folder, PlainFolder
from launcher.checkpoints.remote import AnyPath, size_of
from launcher.errors import InputError, LaunchError, Option, brief
from launcher.tokenizer.settings import END_OF_TEXT, MOST_TOKENIZER_BYTES, SETTINGS_FILES, TokenizerSettings

_MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
VOCABULARY_FILES = ("tokenizer.json", *_MERGES_OF)
UNREAD_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "vocab.txt")  # SentencePiece's, BERT's
_CHAT_TEMPLATE, _MORE_CHAT_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
TOKENIZER_FILES = (*VOCABULARY_FILES, *_MERGES_OF.values(), *UNREAD_FILES, *SETTINGS_FILES, _CHAT_TEMPLATE)
# transformers' classes that use a vocabulary and merges as GPT-2's does, without their endings.
_LIKE_GPT2 = ("GPT2", "GPTNeoX", "CodeGen", "PreTrained", "TokenizersBackend", "Auto")
_BYTES = 256


@dataclass(frozen=True)
class SavedTokenizer:
    tokenizer: Tokenizer  # with the settings applied
    settings: TokenizerSettings
    folder: Folder  # of the settings

    def special_id(self, role: str) -> int | None:
        text = self.settings.special_token(role)
        index: int | None = self.tokenizer.token_to_id(text) if text else None
        return index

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
    name = folder.first_of(*VOCABULARY_FILES)
    return read_tokenizer(folder, name, settings_folder) if name else None


def read_tokenizer(folder: Folder, name: str, settings_folder: Folder | None = None) -> SavedTokenizer:
    """The tokenizer in a file. Its settings are by default those beside it, if it has one of the usual names."""
    path = folder.file(name)
    beside = settings_folder or folder
    settings = TokenizerSettings.read(beside) if settings_folder or name in VOCABULARY_FILES else TokenizerSettings()
    try:
        tokenizer = _from_vocabulary(folder, path, settings) if name in _MERGES_OF else Tokenizer.from_str(_text(path))
    except (LaunchError, MemoryError):
        raise
    except Exception as error:  # tokenizers raises the bare class
        raise InputError(
            f"{path} is not a tokenizer that can be read ({error}). Give one with ", Option("tokenizer"), "."
        ) from None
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
    return SavedTokenizer(tokenizer, settings, beside)


def count_real_tokens(tokenizer: Tokenizer) -> int:
    """The number of tokens before the padding. GPT-J's tokenizer names its padding rows, which were never trained."""
    count: int = tokenizer.get_vocab_size()
    while count and (tokenizer.id_to_token(count - 1) or "").startswith("<|extratoken_"):
        count -= 1
    return count


def _from_vocabulary(folder: Folder, path: AnyPath, settings: TokenizerSettings) -> Tokenizer:
    kind = settings.values.get("tokenizer_class") or "GPT2"
    if not kind.startswith(_LIKE_GPT2):
        raise InputError(
            f"{path} belongs to a {brief(kind)}, which launch reads only as a tokenizer.json. Load it with "
            "transformers' AutoTokenizer, and save it again."
        )
    vocabulary = json.loads(_text(path))
    merges_file = folder.file(_MERGES_OF[path.name])
    lines = _text(merges_file).split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    if lost := _first_unmade_token(vocabulary, merges, settings.added_texts()):
        raise InputError(
            f"{merges_file} is cut short, or is another tokenizer's: none of its {len(merges):,} merges makes "
            f"{brief(lost)}, token {vocabulary[lost]} of {path.name}. Copy or download it again."
        )
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if END_OF_TEXT in vocabulary:
        tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def _first_unmade_token(vocabulary: dict[str, int], merges: list[tuple[str, str]], added: Container[str]) -> str | None:
    """A token that a lost merge would have made: one that no merge gives, though it joins two that can be had.

    Marks such as <pad> do not, and words that were appended after the end token were never learnt.
    """
    made = {token for token in vocabulary if len(token) == 1} | set(map("".join, merges))
    end = vocabulary.get(END_OF_TEXT, 0)
    for token in sorted(vocabulary.keys() - made, key=vocabulary.__getitem__):
        was_appended = end >= _BYTES and vocabulary[token] >= end
        if token in added or was_appended:
            continue
        if any(token[:cut] in made and token[cut:] in made for cut in range(1, min(len(token), _BYTES))):
            return token
    return None


def _text(path: AnyPath) -> str:
    if size_of(path) > MOST_TOKENIZER_BYTES:
        raise InputError(f"{path} is over the limit of {MOST_TOKENIZER_BYTES >> 20} MiB. Is it the right file?")
    with io.TextIOWrapper(path.open("rb"), "utf-8-sig") as file:
        try:
            return file.read()
        except UnicodeError:
            raise InputError(f"{path} is cut short, or is not text. Copy or download it again.") from None


def token_bytes(token: str) -> bytes:
    """What an entry of a byte-level vocabulary stands for. Bytes that do not print are spelt from U+0100 on."""
    unprintable = [*range(33), *range(127, 161), 173]
    as_latin_1 = token.translate(dict(enumerate(unprintable, 256)))
    return as_latin_1.encode("latin-1", "backslashreplace")
