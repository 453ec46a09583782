"""Tokens as text, for a response's `logprobs` and `echo`."""

from functools import cache

from tokenizers import Tokenizer

from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.loading import token_bytes


class TokenNames:
    """Gives each token a name of its own, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.name = cache(self._name)

    def _name(self, token: int) -> str:
        if self.tokenizer is None:
            return f"token_id:{token}"
        text: str = self.tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # part of a character
            content = token_bytes(self.tokenizer.id_to_token(token) or "")
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)
        return text or f"token_id:{token}"

    def detokenize(self, tokens: tuple[int, ...]) -> tuple[str, list[int]]:
        """The text of these tokens, and where each starts in it."""
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        detokenizer = Detokenizer(self.tokenizer, ())
        for token in tokens:
            detokenizer.add(token)
        detokenizer.close()
        return detokenizer.text, detokenizer.offsets[: len(tokens)]
