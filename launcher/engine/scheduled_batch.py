"""What the scheduler hands to the model runner. It is plain data, so that process 0 can send it to the others."""

from typing import Any, NamedTuple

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


class BatchEntry(NamedTuple):
    """One sequence's part of a step."""

    replica: int
    start: int  # the position of the first token
    tokens: list[int]
    block_tables: list[list[int]]  # for each kind of layer, the page of each PAGE positions
    next_tokens: list[int]  # for each of the last few tokens, whose logits are needed: the one to score, or PICK
    options: RowOptions
    key: list[int]  # with the position, it alone decides the random numbers
    history: list[int]  # every token up to the last of these, if there is a penalty

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class ScheduledBatch(NamedTuple):
    entries: list[BatchEntry]
    is_prefill: bool
    steps: int = 1  # if more, each entry has one token, and each step takes the tokens that the last one sampled

    @classmethod
    def from_json(cls, value: Any) -> "ScheduledBatch":
        """The batch, from the nested lists that JSON makes of it."""
        batch = cls(*value)
        entries = [BatchEntry(*entry) for entry in batch.entries]
        return batch._replace(entries=[entry._replace(options=RowOptions(*entry.options)) for entry in entries])
