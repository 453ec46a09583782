"""The sampler's arrays for one step, and how a batch's entries fill them."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from launcher.engine.scheduled_batch import PICK, BatchEntry, RowOptions
from launcher.mesh.axes import VOCAB_LINE
from launcher.sampling_params import MOST_BANNED_TOKENS, MOST_BIASES
from launcher.spec import ModelSpec
from launcher.tokenizer.token_rules import MOST_END_TOKENS, TokenRules
from launcher.tokenizer.vocabulary import WORD_BITS
from launcher.util.sizes import round_up

NO_TOKEN = np.iinfo(np.int32).max  # an id past any vocabulary


@register_dataclass
@dataclass(frozen=True)
class SamplingMetadata:
    """What the sampler needs for each row of logits. Each array has a leading axis of rows."""

    known: Array  # the token to score, or PICK
    positions: Array  # of the token that the logits follow
    key: Array  # uint32 [2]
    options: Array  # float32, in the order of RowOptions
    history: Array | None  # [context]: the row's tokens so far, then NO_TOKEN
    # Without these two, the basic sampler is compiled, which has no stage that needs them.
    rules: TokenRules | None
    forbidden: Array | None  # uint32: a bit for each token that a grammar rules out

    def after(self, tokens: Array) -> "SamplingMetadata":
        """The metadata of the next decode step, once each row has its token."""
        positions = self.positions + 1
        history = self.history
        if history is not None:
            history = history.at[jnp.arange(len(tokens)), positions].set(tokens, mode="drop")
        return replace(self, positions=positions, history=history)


def sampling_metadata(
    entries: list[BatchEntry], spec: ModelSpec, replicas: int, rows: int, has_history: bool
) -> tuple[SamplingMetadata, list[slice]]:
    """The metadata for `rows` rows of logits on each replica, and where each entry's rows lie."""
    count = rows * replicas
    arrays: dict[str, Any] = {
        "known": np.full(count, PICK, np.int32),
        "positions": np.zeros(count, np.int32),
        "key": np.zeros((count, 2), np.uint32),
        "options": np.zeros((count, len(RowOptions._fields)), np.float32),
        "history": np.full((count, spec.context), NO_TOKEN, np.int32) if has_history else None,
        "rules": None,
        "forbidden": None,
    }
    if any(entry.rules and PICK in entry.next_tokens for entry in entries):
        arrays["rules"] = _no_rules(count)
        arrays["forbidden"] = np.zeros((count, round_up(spec.vocab_size, VOCAB_LINE) // WORD_BITS), np.uint32)
    next_rows = list(range(0, count, rows))
    places = []
    for entry in entries:
        first = next_rows[entry.replica]
        place = slice(first, first + len(entry.next_tokens))
        next_rows[entry.replica] = place.stop
        places.append(place)
        arrays["known"][place] = entry.next_tokens
        arrays["positions"][place] = range(entry.stop - len(entry.next_tokens), entry.stop)
        arrays["key"][place] = entry.key
        arrays["options"][place] = entry.options
        if picks := entry.next_tokens.count(PICK):
            _fill_picks(arrays, slice(place.stop - picks, place.stop), entry)
    return SamplingMetadata(**arrays), places


def _no_rules(count: int) -> TokenRules:
    return TokenRules(
        biased=np.zeros((count, MOST_BIASES), np.int32),
        biases=np.zeros((count, MOST_BIASES), np.float32),
        banned=np.zeros((count, MOST_BANNED_TOKENS), np.int32),
        to_ban_end=np.zeros((count, MOST_BANNED_TOKENS), np.int32),
        end_tokens=np.full((count, MOST_END_TOKENS), NO_TOKEN, np.int32),
    )


def _fill_picks(arrays: dict[str, Any], place: slice, entry: BatchEntry) -> None:
    """Fills in what only the rows that pick a token need. They are an entry's last."""
    if entry.history:
        history = np.array(entry.history, np.int32)
        for row in range(place.start, place.stop):
            length = arrays["positions"][row] + 1
            arrays["history"][row, :length] = history[:length]
    if entry.rules:
        for table, own in zip(arrays["rules"], entry.rules, strict=True):
            table[place, : len(own)] = own
    for row, allowed in enumerate(entry.allowed, place.start):
        arrays["forbidden"][row, : len(allowed)] = ~allowed
