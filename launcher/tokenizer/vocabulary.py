"""What the engine knows of a model's tokens."""

from dataclasses import dataclass

from launcher.errors import InputError, Option, Part
from launcher.tokenizer.sentencepiece import AnyTokenizer

WORD_BITS = 32  # the tokens in each word of a mask of the vocabulary


@dataclass(frozen=True)
class Vocabulary:
    size: int
    real_size: int  # ids from here on are padding, and are never picked
    end_tokens: tuple[int, ...]
    tokenizer: AnyTokenizer | None
    start_tokens: tuple[int, ...] = ()  # what the tokenizer puts before a text
    unread_file: str | None = None  # of the model's own tokenizer, where that is of a kind that we do not read
    virtual_tokens: int = 0  # of a soft prompt, which come before every prompt and are in no result

    def require_tokenizer(self, need: Part) -> AnyTokenizer:
        """The tokenizer, or an error which says that `need` cannot do without one."""
        if self.unread_file:
            raise InputError(
                need,
                f" needs the model's tokenizer, but launch does not read {self.unread_file} as its "
                "tokenizer_class does. Give it as a tokenizer.json with ",
                Option("tokenizer"),
                ", or work with token ids.",
            )
        if self.tokenizer is None:
            raise InputError(
                need,
                " needs a tokenizer, and none lies with the weights. Name one with ",
                Option("tokenizer"),
                " (",
                Option("tokenizer", "gpt2"),
                " if the model kept GPT-2's), or work with token ids.",
            )
        return self.tokenizer
