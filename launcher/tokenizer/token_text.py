"""What a single token stands for within a text, for every kind of tokenizer."""

import re

from launcher.tokenizer.byte_level import token_bytes
from launcher.tokenizer.detokenizer import anchor_of
from launcher.tokenizer.sentencepiece import AnyTokenizer

_BYTE_FALLBACK = re.compile("<0x([0-9A-F]{2})>")


class TokenText:
    """Each token's bytes as it continues a text, and so with its space."""

    def __init__(self, tokenizer: AnyTokenizer) -> None:
        self._tokenizer = tokenizer
        self._anchor = anchor_of(tokenizer)
        self._anchor_length = len(tokenizer.decode(self._anchor, skip_special_tokens=False))

    def bytes_of(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. An id that the tokenizer lacks has none."""
        decoded: str = self._tokenizer.decode([*self._anchor, token], skip_special_tokens=False)
        text = decoded[self._anchor_length :]
        spelling = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" not in text or "\ufffd" in spelling:
            return text.encode()
        fallback = _BYTE_FALLBACK.fullmatch(spelling)
        return bytes.fromhex(fallback[1]) if fallback else token_bytes(spelling)
