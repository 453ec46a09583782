"""Tokens as text, for a response's `logprobs` and `echo`."""

from functools import cache

from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.sentencepiece import AnyTokenizer
from launcher.tokenizer.token_text import TokenText


class TokenNames:
    """Gives each token a name of its own, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: AnyTokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.name = cache(self._name)
        self._token_text = None if tokenizer is None else TokenText(tokenizer)

    def _name(self, token: int) -> str:
        if self.tokenizer is None or self._token_text is None:
            return f"token_id:{token}"
        spelled = self._token_text.bytes_of(token)
        text = spelled.decode(errors="replace")
        if "\ufffd" in text:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
        namesake = self.tokenizer.token_to_id(text.replace(" ", "▁"))
        if namesake is not None and namesake != token and self._token_text.bytes_of(namesake) == spelled:
            return str(self.tokenizer.id_to_token(token))  # as <0x41> is of A, or ##. of .
        return text or f"token_id:{token}"

    def detokenize(self, tokens: tuple[int, ...]) -> tuple[str, list[int]]:
        """The text of these tokens, and where each starts in it."""
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        detokenizer = Detokenizer(self.tokenizer, (), continues=False)
        for token in tokens:
            detokenizer.add(token)
        detokenizer.close()
        return detokenizer.text, detokenizer.offsets[: len(tokens)]
