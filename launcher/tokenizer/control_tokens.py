"""Tells the special tokens that a chat template wrote from those that a client's text only spells.

Searching the messages would not do: a template may join, trim or change the case of them. So it is rendered a second
time with their characters masked, and only the special tokens that are still there are its own.
"""

import re
from collections.abc import Sequence
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from launcher.errors import InputError, brief
from launcher.tokenizer.encoding import encode_text
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.sentencepiece import SentencePieceTokenizer
from launcher.tokenizer.vocabulary import Vocabulary

_MASK = "\ue000"  # for private use: it has no case, and is no space
_TRIMMED_OR_ESCAPED = r'\s"\\\x00-\x1f'  # masking these would change the length of a template's text
_NEVER = "(?!)"


class ControlTokens:
    """A model's special tokens, with the added ones that its chat template uses as such."""

    def __init__(self, saved: SavedTokenizer, vocabulary: Vocabulary, template: str) -> None:
        self._tokenizer = saved.tokenizer
        self._tokens = _control_tokens(saved, vocabulary, template)
        self._ids = {token.content: index for index, token in self._tokens.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or _NEVER)
        self._masked_characters = re.compile(f"[^{_TRIMMED_OR_ESCAPED}]")
        if any(self.mask(text) == text for text in self._ids):  # a token of spaces alone
            self._masked_characters = re.compile(".", re.DOTALL)
        # The unknown token is the tokenizer's own answer to rare characters, unless it has another role too.
        unknown = saved.special_id("unk_token")
        has_other_role = unknown in (*vocabulary.end_tokens, saved.special_id("bos_token"))
        self._counted = set(self._tokens) if has_other_role else self._tokens.keys() - {unknown}

    def mask(self, text: str) -> str:
        """A text of the same length that can be no part of a control token."""
        return self._masked_characters.sub(_MASK, text)

    def encode(self, text: str, masked_text: str, clients_texts: Sequence[str]) -> list[int]:
        """The ids of a rendered `text`, whose only control tokens are those that `masked_text` has too."""
        own = self._places(masked_text)
        is_aligned = len(text) == len(masked_text) and all(text.startswith(token, start) for start, token in own)
        # Where the template looks into the messages, only the order of its tokens can be compared.
        spells_none = self._places(text) == own if is_aligned else not any(map(self._pattern.search, clients_texts))
        if spells_none:
            ids = encode_text(self._tokenizer, text)
            if self._among(ids) == self._among([self._ids[token] for _, token in own]):
                return ids
        if not is_aligned:
            raise InputError(
                "the model's chat template rewrites these messages, so its own special tokens cannot be told from "
                "their text. Leave the text of special tokens out of them."
            )
        return self._encode_around(text, own)

    def _places(self, text: str) -> list[tuple[int, str]]:
        return [(match.start(), match[0]) for match in self._pattern.finditer(text)]

    def _among(self, ids: list[int]) -> list[int]:
        return [index for index in ids if index in self._counted]

    def _encode_around(self, text: str, own: list[tuple[int, str]]) -> list[int]:
        """The template's own tokens, with all that lies between them as ordinary text."""
        ids = []
        position = 0
        strips_next = False
        for start, content in own:
            token = self._tokens[self._ids[content]]
            between = text[position:start]
            between = between.lstrip() if strips_next else between
            between = between.rstrip() if token.lstrip else between
            ids += self._encode_ordinary(between)
            ids.append(self._ids[content])
            position = start + len(content)
            strips_next = token.rstrip
        rest = text[position:]
        return ids + self._encode_ordinary(rest.lstrip() if strips_next else rest)

    def _encode_ordinary(self, text: str) -> list[int]:
        if isinstance(self._tokenizer, SentencePieceTokenizer):
            ids = self._tokenizer.encode_pieces(text)
        else:
            ids = encode_text(self._ordinary_tokenizer, text)
        for index in self._among(ids):  # it is a word of the vocabulary too
            content = brief(self._tokens[index].content)
            raise InputError(f"a message holds {content}, which the tokenizer reads only as a special token.")
        return ids

    @cached_property
    def _ordinary_tokenizer(self) -> Tokenizer:
        """A copy that does not look for control tokens. Other threads are using the model's own."""
        assert isinstance(self._tokenizer, Tokenizer)
        copy = Tokenizer.from_str(self._tokenizer.to_str())
        copy.add_special_tokens(list(self._ids))
        copy.encode_special_tokens = True
        return copy


def _control_tokens(saved: SavedTokenizer, vocabulary: Vocabulary, template: str) -> dict[int, AddedToken]:
    """Fine-tunes often add their marks of turns as ordinary tokens, so the flag `special` alone does not tell."""
    named = {*saved.special_tokens(vocabulary.end_tokens).values(), *saved.settings.listed_special_tokens()}
    tokens = {}
    for index, token in saved.tokenizer.get_added_tokens_decoder().items():
        text = token.content
        is_mark = text in named or text in template or index in vocabulary.end_tokens or text.startswith("<|")
        if token.special or (is_mark and text.strip()):  # GPT-NeoX's runs of spaces are added tokens
            tokens[index] = token
    return tokens
