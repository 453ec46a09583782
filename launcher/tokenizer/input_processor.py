"""Turns prompts into token ids that the model can take, or says why it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from launcher.errors import InputError, Option, Part, brief
from launcher.sampling_params import DEFAULT_NEW_TOKENS, SamplingParams
from launcher.tokenizer.encoding import encode_text
from launcher.tokenizer.text_tokenizer import as_token_ids, require_in_vocabulary
from launcher.tokenizer.token_rules import TokenRules, end_tokens_of, token_rules
from launcher.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from launcher.tokenizer.grammar import Grammar

Prompt = str | Sequence[int]
MOST_PROMPT_CHARACTERS = 4_000_000
_CHARACTERS_A_TOKEN = 64  # text beyond this for each position of the context is not worth tokenizing


class PromptTooLong(InputError):
    """The prompt does not fit in the context."""


@dataclass(frozen=True)
class InputProcessor:
    """Tokenizes and checks prompts, for one model and one set of sampling parameters."""

    vocabulary: Vocabulary
    context: int
    params: SamplingParams
    own_new_tokens: int | None = None  # the model's default
    # These are made at once, so that no mistake or delay reaches the engine's thread.
    end_tokens: tuple[int, ...] = field(init=False, compare=False)
    rules: TokenRules = field(init=False, compare=False, repr=False)
    grammar: "Grammar | None" = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.params.stop:
            self.vocabulary.require_tokenizer(Option("stop"))
        wanted = self.params.max_new_tokens or 0
        if wanted >= self.real_context:
            raise InputError(
                Option("max_new_tokens", wanted),
                f" leaves no room for a prompt in the context of {self.real_context}. "
                f"Ask for at most {self.real_context - 1}.",
            )
        object.__setattr__(self, "end_tokens", end_tokens_of(self.params, self.vocabulary))
        object.__setattr__(self, "rules", token_rules(self.params, self.vocabulary))
        object.__setattr__(self, "grammar", self._compiled_grammar())

    def _compiled_grammar(self) -> "Grammar | None":
        if not self.params.has_grammar:
            return None
        from launcher.tokenizer.grammar import Grammar  # llguidance is slow to import

        return Grammar(self.vocabulary, self.params.json_schema, self.params.regex)

    @property
    def real_context(self) -> int:
        """The positions that a soft prompt leaves for real tokens."""
        return self.context - self.vocabulary.virtual_tokens

    @property
    def default_new_tokens(self) -> int:
        return self.own_new_tokens or DEFAULT_NEW_TOKENS

    def longest(self, prompt_length: int) -> int:
        """How many positions a prompt and its completion can come to, with any soft prompt."""
        wanted = self.params.max_new_tokens
        new_tokens = self.default_new_tokens if wanted is None else wanted
        return min(self.context, self.vocabulary.virtual_tokens + prompt_length + new_tokens)

    def encode(self, prompt: object) -> list[int]:
        return self._checked(self.start_of(prompt), self._token_ids(prompt))

    def start_of(self, prompt: object) -> list[int]:
        """The tokens that are put before a prompt. Token ids get none."""
        return list(self.vocabulary.start_tokens) if isinstance(prompt, str) else []

    def _checked(self, start: list[int], body: list[int]) -> list[int]:
        tokens = self._fit(start + body or self._start_of_text(), len(start))
        require_in_vocabulary(tokens, self.vocabulary)
        return tokens

    def encode_pair(self, pair: object) -> tuple[list[int], int]:
        """A context and its continuation, each tokenized alone, and how many of the tokens are the context's."""
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise InputError(f"{brief(pair)} is not a pair. Give (context, continuation).")
        start = self.start_of(pair[0])
        context = self._token_ids(pair[0])
        continuation = self._token_ids(pair[1])
        room = self.real_context - max(1, len(start))
        if len(continuation) > room:
            raise InputError(
                f"the continuation has {len(continuation):,} tokens, but the context of {self.real_context} has "
                f"room for {room}. Score it in parts."
            )
        if not start + context:
            context = self._start_of_text()
        tokens = self._checked(start, context + continuation)
        return tokens, len(tokens) - len(continuation)

    def _token_ids(self, prompt: object) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._worth_tokenizing(prompt)
            return encode_text(self.vocabulary.require_tokenizer("a text prompt"), prompt)
        tokens = as_token_ids(prompt)
        if tokens is None:
            raise InputError(f"the prompt is {brief(prompt)}, but it must be text or a list of whole token ids.")
        return tokens

    def _worth_tokenizing(self, text: str) -> str:
        if len(text) > MOST_PROMPT_CHARACTERS:
            raise InputError(f"the prompt is over the limit of {MOST_PROMPT_CHARACTERS:,} characters. Shorten it.")
        most = _CHARACTERS_A_TOKEN * self.real_context
        if len(text) > most and not self.params.truncate:
            raise PromptTooLong(
                f"the prompt has {len(text):,} characters, too many for the context of {self.real_context} tokens. "
                "Shorten it, or add ",
                Option("truncate", True),
                " to keep its end.",
            )
        return text[-most:]

    def _start_of_text(self) -> list[int]:
        """The tokens that stand for an empty prompt. In training, every document followed an end-of-text token."""
        if self.vocabulary.start_tokens:
            return list(self.vocabulary.start_tokens)
        if not self.vocabulary.end_tokens:
            raise InputError(
                "the prompt is empty, and the model has no end-of-text token to start from. Give a prompt."
            )
        return [self.vocabulary.end_tokens[0]]

    def _fit(self, tokens: list[int], start_length: int) -> list[int]:
        """The tokens, truncated to fit if that was asked for. Truncating spares the start tokens."""
        wanted = self.params.max_new_tokens
        room = self.real_context - (1 if wanted is None else wanted)
        if len(tokens) <= room:
            return tokens
        if self.params.truncate:
            reserved = min(self.default_new_tokens, self.real_context // 2) if wanted is None else wanted
            kept = self.real_context - reserved
            start = tokens[: min(start_length, kept)]
            return start + tokens[len(tokens) - kept + len(start) :]
        left = self.real_context - len(tokens)
        fewer: list[Part] = ["ask for ", Option("max_new_tokens", left), ", "] if left > 0 else []
        raise PromptTooLong(
            f"the prompt has {len(tokens):,} tokens, but the context of {self.real_context} has room for {room} beside "
            "the new ones. Shorten it, ",
            *fewer,
            "or add ",
            Option("truncate", True),
            " to keep its end.",
        )
