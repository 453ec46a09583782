"""A request's biases, bans and end tokens, checked against a vocabulary and laid out for the sampler."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from launcher.errors import InputError, Option, brief
from launcher.sampling_params import MOST_BANNED_TOKENS, Ban, SamplingParams
from launcher.tokenizer.encoding import encode_text, require_unicode
from launcher.tokenizer.vocabulary import Vocabulary

MOST_END_TOKENS = 48  # that a minimum length or a beam search can take: the model's, and the stop tokens


class TokenRules(NamedTuple):
    """Flat arrays. The sampler pads each to its limit, so that no request's rules compile anything."""

    biased: Any  # token ids
    biases: Any
    banned: Any  # the bans' tokens, end to end
    to_ban_end: Any  # for each of those, how many are left of its ban: 1 at the last
    end_tokens: Any  # which a minimum length holds back


def end_tokens_of(params: SamplingParams, vocabulary: Vocabulary) -> tuple[int, ...]:
    """The tokens that end a completion."""
    _require_known(Option("stop_token"), params.stop_token, vocabulary)
    own = () if params.ignore_eos else vocabulary.end_tokens
    return tuple(dict.fromkeys((*own, *params.stop_token)))


def token_rules(params: SamplingParams, vocabulary: Vocabulary) -> TokenRules:
    _require_known(Option("logit_bias"), params.logit_bias, vocabulary)
    end_tokens = end_tokens_of(params, vocabulary)
    has_minimum = params.min_new_tokens or params.min_length
    if (has_minimum or params.beams > 1) and len(end_tokens) > MOST_END_TOKENS:
        raise InputError(
            f"{len(end_tokens)} tokens would end the text, but a minimum length or a beam search takes at most "
            f"{MOST_END_TOKENS}. Give fewer."
        )
    banned: list[int] = []
    to_ban_end: list[int] = []
    for ban in params.ban:
        tokens = _tokens_of(ban, vocabulary)
        if len(tokens) == 1 and tokens[0] in end_tokens:  # transformers skips it, and many models' files list it
            continue
        banned += tokens
        to_ban_end += range(len(tokens), 0, -1)
        if len(banned) > MOST_BANNED_TOKENS:
            raise InputError(Option("ban"), f" is over the limit of {MOST_BANNED_TOKENS:,} tokens in all. Give fewer.")
    return TokenRules(
        biased=np.array(list(params.logit_bias), np.int32),
        biases=np.array(list(params.logit_bias.values()), np.float32),
        banned=np.array(banned, np.int32),
        to_ban_end=np.array(to_ban_end, np.int32),
        end_tokens=np.array(end_tokens if has_minimum else (), np.int32),
    )


def _tokens_of(ban: Ban, vocabulary: Vocabulary) -> list[int]:
    if isinstance(ban, str):
        require_unicode("a ban", ban)
        tokens = encode_text(vocabulary.require_tokenizer(Option("ban")), ban)
    else:
        tokens = list(ban)
    if not tokens:
        raise InputError(Option("ban"), f" holds {brief(ban)}, of which the tokenizer makes no token. Leave it out.")
    _require_known(Option("ban"), tokens, vocabulary)
    return tokens


def _require_known(option: Option, tokens: Iterable[int], vocabulary: Vocabulary) -> None:
    for token in tokens:
        if token >= vocabulary.size:
            raise InputError(
                option,
                f" has the token id {token}, which is outside the model's vocabulary, 0 to {vocabulary.size - 1}. "
                "Use the ids of this model's tokenizer.",
            )
