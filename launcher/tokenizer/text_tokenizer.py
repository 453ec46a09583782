"""Text to token ids and back, the same for every kind of tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from launcher.errors import InputError, brief
from launcher.tokenizer.encoding import encode_text, require_unicode
from launcher.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False, repr=False)  # a Flax module hashes and prints its fields
class TextTokenizer:
    """A model's tokenizer, as `model.tokenizer` gives it."""

    vocabulary: Vocabulary

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, after the start token that it would get as a prompt."""
        tokenizer = self.vocabulary.require_tokenizer("encoding text")
        if not isinstance(text, str):
            raise InputError(f"{brief(text)} is not text. Encode one string at a time.")
        require_unicode("the text", text)
        start = self.vocabulary.start_tokens if add_special_tokens else ()
        return [*start, *encode_text(tokenizer, text)]

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of some ids. Those that only pad the model's vocabulary have none."""
        tokenizer = self.vocabulary.require_tokenizer("decoding tokens")
        ids = as_token_ids(tokens)
        if ids is None:
            raise InputError(f"{brief(tokens)} is not a list of whole token ids. Decode one such list at a time.")
        require_in_vocabulary(ids, self.vocabulary)
        text: str = tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)
        return text


def as_token_ids(value: object) -> list[int] | None:
    """A list, tuple or array of whole numbers as a list, or None if the value is anything else."""
    listed = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(listed, list | tuple):
        return None
    kinds = set(map(type, listed))
    if all(kind is not bool and issubclass(kind, Integral) for kind in kinds):
        return list(map(int, listed))
    return None


def require_in_vocabulary(tokens: list[int], vocabulary: Vocabulary) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocabulary.size):
        stray = next(token for token in tokens if not 0 <= token < vocabulary.size)
        raise InputError(
            f"the token id {brief(stray)} is outside the model's vocabulary, 0 to {vocabulary.size - 1}. "
            "Use the tokenizer that the model was trained with."
        )
