"""Other servers' names and forms for the parameters that we compute."""

import json
import math
from collections.abc import Iterator
from typing import Any

from launcher.errors import brief
from launcher.server.errors import APIError
from launcher.server.structured_output import GRAMMAR_READERS

# Each parameter with its other names: OpenAI's, vLLM's, transformers', llama.cpp's, Ollama's and Kobold's.
_OTHER_NAMES = {
    "max_tokens": ("max_completion_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "min_tokens": ("min_new_tokens",),
    "seed": ("sampler_seed",),
    "stop": ("stopping_strings", "stop_sequence"),
    "stop_token_ids": ("stop_token",),
    "top_logprobs": ("n_probs",),
    "typical_p": ("typical", "typ_p"),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "no_repeat_ngram": ("no_repeat_ngram_size",),
    "ban": ("bad_words_ids",),
    "beams": ("num_beams",),
    "regex": ("guided_regex",),
    "truncation_length": ("max_context_length", "num_ctx", "n_ctx"),
    "prompt_cache_key": ("cache_salt",),
}
_OUR_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in others}

# The value with which a client says that it has not set a parameter.
_UNSET = {
    "seed": -1,
    "sampler_seed": -1,
    "n_predict": -1,
    "num_predict": -1,
    "truncation_length": 0,
    "stop": "",
    "regex": "",
    "guided_regex": "",
    "guided_json": "",
    "guided_choice": [],
}


def in_our_terms(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The parameters by our names, and for each the name that the client used."""
    values: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, name, value in _renamed(given):
        if name not in values:
            values[name] = value
            spellings[name] = spelling
        elif not is_same(values[name], value):
            first = f"{spellings[name]} is {brief(given[spellings[name]])}"
            message = f"{spelling} is {brief(given[spelling])} and {first}, but they set the same thing. Give one."
            raise APIError(400, message, spelling)
    return values, spellings


def is_same(first: Any, second: Any) -> bool:
    """Whether two JSON values are equal. Python's own test takes true for 1."""
    try:
        return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)
    except RecursionError:
        return False


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _renamed(given: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each parameter that is set: the client's name for it, ours, and its value in our form."""
    for spelling, value in given.items():
        if spelling in _UNSET and is_same(value, _UNSET[spelling]):
            continue
        if spelling in GRAMMAR_READERS:
            for name, grammar in GRAMMAR_READERS[spelling](value, spelling).items():
                yield spelling, name, grammar
        else:
            name = _OUR_NAMES.get(spelling, spelling)
            yield spelling, name, _in_our_form(name, value)


def _in_our_form(name: str, value: Any) -> Any:
    if name == "top_k" and type(value) is int and value == -1:
        return 0
    if name == "stop" and isinstance(value, list):
        return [stop for stop in value if stop != ""]
    if name == "logit_bias" and isinstance(value, list) and all(map(_is_bias_pair, value)):  # llama.cpp's form
        return {token: -math.inf if bias is False else bias for token, bias in value}
    return value


def _is_bias_pair(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and type(entry[0]) is int
