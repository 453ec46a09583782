"""What changes one row's logits before a token is picked: biases, penalties and bans, in transformers' order.

Each works from the row's history on the device, so several steps can run before the host sees a token.
"""

import jax
import jax.numpy as jnp
from jax import Array

from launcher.engine.sampling_metadata import NO_TOKEN, SamplingMetadata
from launcher.engine.scheduled_batch import RowOptions
from launcher.sampling_params import LONGEST_NGRAM
from launcher.tokenizer.token_rules import TokenRules
from launcher.tokenizer.vocabulary import WORD_BITS

_BEFORE_THE_START = -1  # in place of a token


def processed(logits: Array, row: SamplingMetadata, options: RowOptions) -> Array:
    """The logits after every processor but the grammar's."""
    history = row.history
    rules = row.rules
    assert history is not None
    if rules is None:
        return _with_repetition_penalty(logits, history, options.penalty)
    length = row.positions + 1
    logits = logits.at[rules.biased].add(rules.biases)
    logits = _with_repetition_penalty(logits, history, options.penalty)
    logits = _with_count_penalties(logits, history, options)
    ruled_out = [
        _ends_of_repeats(history, length, options.no_repeat_ngram),
        _ends_of_bans(history, length, rules),
        jnp.where(length < options.min_length, rules.end_tokens, NO_TOKEN),
    ]
    return logits.at[jnp.concatenate(ruled_out)].set(-jnp.inf, mode="drop")


def without_forbidden(lines: Array, forbidden: Array) -> Array:
    """The logits, with -inf for each token whose bit is set."""
    words = forbidden[: lines.size // WORD_BITS, None]
    is_forbidden = words & (jnp.uint32(1) << jnp.arange(WORD_BITS, dtype=jnp.uint32)) > 0
    return jnp.where(is_forbidden, -jnp.inf, lines.reshape(-1, WORD_BITS)).reshape(lines.shape)


def _with_repetition_penalty(logits: Array, history: Array, penalty: Array) -> Array:
    seen = logits.at[history].get(mode="clip")
    penalized = jnp.where(seen > 0, seen / penalty, seen * penalty)
    return logits.at[history].set(penalized, mode="drop")


def _with_count_penalties(logits: Array, history: Array, options: RowOptions) -> Array:
    """OpenAI's presence and frequency penalties, which do not count the prompt."""
    generated = jnp.where(jnp.arange(len(history)) >= options.prompt_length, history, NO_TOKEN)
    seen = logits.at[generated].get(mode="clip")
    logits = logits.at[generated].set(seen - options.presence_penalty, mode="drop")  # a repeat sets the same value
    return logits.at[generated].add(-options.frequency_penalty, mode="drop")


def _ends_of_repeats(history: Array, length: Array, size: Array) -> Array:
    """Each token of the history that followed the same size - 1 tokens as now come last. Others are NO_TOKEN."""
    reach = LONGEST_NGRAM - 1
    padded = jnp.pad(history, (reach, 0), constant_values=_BEFORE_THE_START)
    latest = jax.lax.dynamic_slice(padded, [length], [reach])
    repeats = size > 0
    for back in range(1, LONGEST_NGRAM):
        earlier = padded[reach - back : -back]
        repeats &= (back >= size) | (earlier == latest[reach - back])
    return jnp.where(repeats, history, NO_TOKEN)


def _ends_of_bans(history: Array, length: Array, rules: TokenRules) -> Array:
    """The last token of each ban whose other tokens the history ends with. Others are NO_TOKEN."""
    back = rules.to_ban_end - 1
    actual = jnp.where(back <= length, history.at[length - back].get(mode="clip"), _BEFORE_THE_START)
    differs = (back > 0) & (actual != rules.banned)
    ends_of_unmet = jnp.where(differs, jnp.arange(len(back)) + back, len(back))
    return jnp.where(back == 0, rules.banned, NO_TOKEN).at[ends_of_unmet].set(NO_TOKEN, mode="drop")
