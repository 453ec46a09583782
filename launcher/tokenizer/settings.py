"""The files beside a vocabulary that change how it is used. They are read as transformers reads them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from launcher.checkpoints.folders import Folder
from launcher.config.fields import Fields
from launcher.config.files import read_mapping
from launcher.errors import InputError, brief

if TYPE_CHECKING:
    from launcher.tokenizer.sentencepiece import AnyTokenizer

END_OF_TEXT = "<|endoftext|>"
MOST_TOKENIZER_BYTES = 128 << 20
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerSettings:
    values: Mapping[str, Any] = field(default_factory=dict)  # tokenizer_config.json, with special_tokens_map.json
    added_ids: Mapping[str, Any] = field(default_factory=dict)  # added_tokens.json
    files: tuple[str, ...] = ()  # those that were there

    @classmethod
    def read(cls, folder: Folder) -> "TokenizerSettings":
        found = {
            name: read_mapping(folder.file(name), MOST_TOKENIZER_BYTES)
            for name in SETTINGS_FILES
            if folder.first_of(name)
        }
        config, special, added = (found.get(name, {}) for name in SETTINGS_FILES)
        # Before transformers 4.34, which lists the added tokens in the config, the map was the one kept up to date.
        values = special | config if "added_tokens_decoder" in config else config | special
        return cls(values, added, tuple(f"{folder}/{name}" for name in found))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "TokenizerSettings":
        return replace(self, values={**defaults, **self.values})

    def special_token(self, role: str) -> str | None:
        entry = self.values.get(role)
        return _added_token(entry).content if entry else None

    def listed_special_tokens(self) -> list[str]:
        """The special tokens that have no role."""
        return list(dict.fromkeys(_added_token(entry).content for entry in self._listed_entries()))

    def added_texts(self) -> set[str]:
        """The tokens that are matched whole, and that no merge makes."""
        return {token.content for token in (*self._numbered_tokens().values(), *self._special_tokens())}

    def apply(self, tokenizer: Tokenizer) -> None:
        fields = Fields(self.values)
        self._add_tokens(tokenizer)
        splitter = tokenizer.pre_tokenizer
        if isinstance(splitter, pre_tokenizers.ByteLevel):
            splitter.add_prefix_space = fields.flag("add_prefix_space", splitter.add_prefix_space)
        if fields.flag("add_bos_token", False) and not start_tokens(tokenizer):
            self._add_start_token(tokenizer)
        tokenizer.encode_special_tokens = fields.flag("split_special_tokens", False)

    def _add_tokens(self, tokenizer: Tokenizer) -> None:
        numbered = self._numbered_tokens()
        described = self.values.get("added_tokens_decoder") or {}
        known = tokenizer.get_added_tokens_decoder()
        # added_tokens.json has no flags, so a token that the tokenizer already has keeps its own.
        tokenizer.add_tokens(
            [token for index, token in numbered.items() if index not in known or str(index) in described]
        )
        for index, token in numbered.items():
            if tokenizer.token_to_id(token.content) != index:
                raise InputError(f"the added token {brief(token.content)} cannot have the id {index}.")
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([token for token in self._special_tokens() if token.content not in added])

    def _add_start_token(self, tokenizer: Tokenizer) -> None:
        text = self.special_token("bos_token") or END_OF_TEXT
        index = tokenizer.token_to_id(text)
        if index is None:
            raise InputError("add_bos_token is true, but there is no bos_token.")
        # The template names the token by a word of its own, since its syntax cannot hold every text.
        start = {"id": "start", "ids": [index], "tokens": [text]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A start:1 $B:1", [start])

    def _numbered_tokens(self) -> dict[int, AddedToken]:
        """The added tokens that have a stated id, in the order of the ids."""
        special = {token.content: token for token in self._special_tokens()}
        tokens = {index: special.get(text) or AddedToken(text) for text, index in self.added_ids.items()}
        for index, entry in (self.values.get("added_tokens_decoder") or {}).items():
            tokens[int(index)] = _added_token(entry, special=False)
        return dict(sorted(tokens.items()))

    def _special_tokens(self) -> Iterator[AddedToken]:
        named = filter(None, map(self.values.get, SPECIAL_ROLES))
        return map(_added_token, (*named, *self._listed_entries()))

    def _listed_entries(self) -> Iterator[Any]:
        for listed in filter(None, map(self.values.get, SPECIAL_LISTS)):
            yield from listed.values() if isinstance(listed, dict) else listed


def start_tokens(tokenizer: "AnyTokenizer") -> tuple[int, ...]:
    """What the tokenizer puts before a text. BERT's [CLS] is not a start token: it asks for a classification."""
    if isinstance(tokenizer, Tokenizer) and tokenizer.post_processor is None:
        return ()  # and a character table may have no "a"
    encoding = tokenizer.encode("a")
    added = []
    for index, text, sequence in zip(encoding.ids, encoding.tokens, encoding.sequence_ids, strict=True):
        if sequence is not None:
            break
        if text != "[CLS]":
            added.append(index)
    return tuple(added)


def _added_token(entry: str | Mapping[str, Any], special: bool = True) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special)
    flags = {"special": special} | {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags)
