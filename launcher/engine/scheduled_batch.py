"""What the scheduler hands to the model runner. It is plain data, so that process 0 can send it to the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from launcher.tokenizer.token_rules import TokenRules

PICK = -1  # in place of a token to score


class RowOptions(NamedTuple):
    """A sequence's sampling options, as numbers."""

    temperature: Any
    top_k: Any
    top_p: Any
    penalty: Any
    top_p_first: Any  # 1 or 0
    entmax: Any  # 1 or 0
    logprobs: Any  # how many of the likeliest tokens each score lists; 0 if no log-probability is wanted
    # The rest count only in an entry that has `rules`.
    min_p: Any = 0
    typical_p: Any = 1
    processed: Any = 0  # 1 if anything but the repetition penalty changes the logits
    presence_penalty: Any = 0
    frequency_penalty: Any = 0
    no_repeat_ngram: Any = 0
    prompt_length: Any = 0
    min_length: Any = 0  # no end token may come at an earlier position
    candidates: Any = 0  # how many continuations a beam lists

    @property
    def changes_logits(self) -> Any:
        return (self.penalty != 1) | (self.processed > 0)


class BatchEntry(NamedTuple):
    """One sequence's part of a step."""

    replica: int
    start: int  # the position of the first token
    tokens: list[int]
    block_tables: list[list[int]]  # for each kind of layer, the page of each PAGE positions
    next_tokens: list[int]  # for each of the last few tokens, whose logits are needed: the one to score, or PICK
    options: RowOptions
    key: list[int]  # with the position, it alone decides the random numbers
    history: list[int]  # every token up to the last of these, if the options change the logits
    rules: TokenRules | None = None  # None if the basic sampler will do
    allowed: Sequence[Any] = ()  # under a grammar, a bitmask of tokens for each PICK
    copy_from: Sequence[int] = ()  # for each kind of layer, a page that the one at `start` must first be a copy of

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def to_json(self) -> "BatchEntry":
        rules = self.rules and TokenRules._make(array.tolist() for array in self.rules)
        return self._replace(rules=rules, allowed=[mask.tolist() for mask in self.allowed])

    @classmethod
    def from_json(cls, value: Any) -> "BatchEntry":
        entry = cls(*value)
        return entry._replace(
            options=RowOptions(*entry.options),
            rules=entry.rules and TokenRules._make(map(np.array, entry.rules)),
            allowed=[np.array(mask, np.uint32) for mask in entry.allowed],
        )


class ScheduledBatch(NamedTuple):
    entries: list[BatchEntry]
    is_prefill: bool
    steps: int = 1  # if more, each entry has one token, and each step takes the tokens that the last one sampled

    def to_json(self) -> "ScheduledBatch":
        """The batch, with lists in place of its arrays."""
        return self._replace(entries=[entry.to_json() for entry in self.entries])

    @classmethod
    def from_json(cls, value: Any) -> "ScheduledBatch":
        """The batch, from the nested lists that JSON makes of it."""
        batch = cls(*value)
        return batch._replace(entries=[BatchEntry.from_json(entry) for entry in batch.entries])
