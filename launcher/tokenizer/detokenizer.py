"""Turns tokens into text as they come."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """One completion's text. It releases only what is final: no half character, nor a stop string's start."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._tokens: list[int] = []
        self.offsets = [0]  # where each token starts in the text, and where the last ends
        self._released = 0
        self._closed = False
        self.text = ""
        self.kept_tokens: int | None = None  # once a stop string has come: how many tokens make the text

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._extend(self._decoder.step(self._tokenizer, token) or "")

    def close(self) -> None:
        if self.kept_tokens is None and self._tokens:
            self.offsets.pop()
            whole = self._tokenizer.decode(self._tokens, skip_special_tokens=False)
            self._extend(whole[len(self.text) :])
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
