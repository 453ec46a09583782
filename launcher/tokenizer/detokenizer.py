"""Turns tokens into text as they come."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial

from launcher.tokenizer.sentencepiece import AnyTokenizer

_ANCHORS_TRIED = 1000


def anchor_of(tokenizer: AnyTokenizer) -> list[int]:
    """A whole token to decode others after. SentencePiece and WordPiece drop the space of a text's first token."""
    for index in range(_ANCHORS_TRIED):
        token = tokenizer.id_to_token(index)
        if token and tokenizer.decode([index], skip_special_tokens=False) == token:
            return [index]
    return []


def drops_first_space(tokenizer: AnyTokenizer) -> bool:
    """Whether a text's first token loses the space that it has after another, as with SentencePiece and WordPiece."""
    anchor = anchor_of(tokenizer)
    decode = partial(tokenizer.decode, skip_special_tokens=False)
    start = decode(anchor) + " "
    tokens = range(min(_ANCHORS_TRIED, tokenizer.get_vocab_size()))
    return any(decode([*anchor, token]) == start + decode([token]) for token in tokens)


class _DecodeStream:
    """Decodes each token after the one before it, since a token's text depends on its neighbour.

    The library's own DecodeStream takes no other tokenizer, and raises on a stray byte after a byte fallback.
    """

    def __init__(self, tokenizer: AnyTokenizer, before: list[int]) -> None:
        self._tokenizer = tokenizer
        self._before = before
        self._known = len(self._decode(before))
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        """The text that this token completes."""
        self._pending.append(token)
        piece = self.rest()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._before = self._pending
        self._known = len(self._decode(self._before))
        self._pending = []
        return piece

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        return self._decode(self._before + self._pending)[self._known :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text


class Detokenizer:
    """One completion's text. It releases only what is final: no half character, nor a stop string's start."""

    def __init__(self, tokenizer: AnyTokenizer, stops: Sequence[str], *, continues: bool = True) -> None:
        """Tokens that continue a prompt keep their first space. Without `continues`, they start a text."""
        self._stops = stops
        self._decoder = _DecodeStream(tokenizer, anchor_of(tokenizer) if continues else [])
        self._tokens: list[int] = []
        self.offsets = [0]  # where each token starts in the text, and where the last ends
        self._released = 0
        self._closed = False
        self.text = ""
        self.kept_tokens: int | None = None  # once a stop string has come: how many tokens make the text

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._extend(self._decoder.step(token))

    def close(self) -> None:
        if self.kept_tokens is None and self._tokens:
            self.offsets.pop()
            self._extend(self._decoder.rest())
        self._closed = True

    def release(self) -> str:
        start = self._released
        self._released = len(self.text) if self._closed else self._start_of_possible_stop()
        return self.text[start : self._released]

    @property
    def released_tokens(self) -> int:
        """How many tokens the released text spells in full."""
        if self._closed:
            return len(self._tokens) if self.kept_tokens is None else self.kept_tokens
        last_boundary = self.offsets[bisect_right(self.offsets, self._released) - 1]
        return bisect_left(self.offsets, last_boundary)

    def _extend(self, piece: str) -> None:
        known = len(self.text)
        self.text += piece
        self.offsets.append(len(self.text))
        found = (self.text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            self.text = self.text[: min(starts)]
            self.kept_tokens = bisect_left(self.offsets, len(self.text))

    def _start_of_possible_stop(self) -> int:
        for start in range(self._released, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stops):
                return start
        return len(self.text)
