"""Tokens as text, for a response's `logprobs` and `echo`."""

import re
from functools import cache

from launcher.tokenizer.byte_level import token_bytes
from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.sentencepiece import AnyTokenizer


class TokenNames:
    """Gives each token a name of its own, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: AnyTokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.name = cache(self._name)

    def _name(self, token: int) -> str:
        if self.tokenizer is None:
            return f"token_id:{token}"
        text = self._text_of(token)
        if "\ufffd" in text:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))
        namesake = self.tokenizer.token_to_id(text.replace(" ", "▁"))
        if namesake not in (None, token) and self._text_of(namesake) == text:  # as <0x41> is of A, or ##. of .
            return str(self.tokenizer.id_to_token(token))
        return text or f"token_id:{token}"

    def _text_of(self, token: int) -> str:
        """A token's text within a longer one, and so with its space."""
        assert self.tokenizer is not None
        detokenizer = Detokenizer(self.tokenizer, ())
        detokenizer.add(token)
        detokenizer.close()
        return detokenizer.text

    def _bytes_of(self, token: int) -> bytes:
        assert self.tokenizer is not None
        spelling = self.tokenizer.id_to_token(token) or ""
        fallback = re.fullmatch("<0x([0-9A-F]{2})>", spelling)
        return bytes.fromhex(fallback[1]) if fallback else token_bytes(spelling)

    def detokenize(self, tokens: tuple[int, ...]) -> tuple[str, list[int]]:
        """The text of these tokens, and where each starts in it."""
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        detokenizer = Detokenizer(self.tokenizer, (), continues=False)
        for token in tokens:
            detokenizer.add(token)
        detokenizer.close()
        return detokenizer.text, detokenizer.offsets[: len(tokens)]
