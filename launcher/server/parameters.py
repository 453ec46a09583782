"""A request's parameters, from whichever client, as SamplingParams."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from launcher.errors import Given, InputError
from launcher.sampling_params import SamplingDefaults, SamplingParams
from launcher.server.bodies import GenerationBody
from launcher.server.errors import input_errors_named
from launcher.server.json_bodies import json_object, validated
from launcher.server.sampler_order import ORDER_PARAMETERS, with_order
from launcher.server.spellings import in_our_terms
from launcher.server.uncomputed import UNCOMPUTED

Body = TypeVar("Body", bound=GenerationBody, covariant=True)

_OPENAI_TEMPERATURE = 1
_SAME_NAMES = (
    "temperature top_k top_p min_p typical_p repetition_penalty presence_penalty frequency_penalty no_repeat_ngram "
    "min_length ban logit_bias seed stop ignore_eos truncate top_logprobs beams length_penalty early_stopping "
    "json_schema regex"
)
# The fields of SamplingParams that a request sets, each with its parameter's name.
_PARAMETERS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "samples": "n",
    "stop_token": "stop_token_ids",
    **{name: name for name in _SAME_NAMES.split()},
}


@dataclass(frozen=True)
class Parameters(Generic[Body]):
    """A body that has the right keys and types."""

    body: Body
    spellings: dict[str, str]  # the client's name for each of the body's fields that it set
    uncomputed: dict[str, Any]  # other servers' parameters, by the client's names

    def errors_named(self, subject: str | None) -> AbstractContextManager[None]:
        """Turns an InputError into a 400 that names options as the client did."""
        names = {field: self.spellings.get(name, name) for field, name in _PARAMETERS.items()}
        names["logprobs"] = "logprobs"
        if self.body.bad_words and not self.body.ban:
            names["ban"] = "bad_words"
        if self.body.use_beam_search and self.body.beams is None:
            names["beams"] = "n"
        return input_errors_named(names, subject)

    def sampling_params(self, defaults: SamplingDefaults, context: int, **settled: Any) -> SamplingParams:
        """The `settled` values, else the request's, else the model's own, else OpenAI's defaults."""
        body = self.body
        options: dict[str, Any] = {"samples": 1}
        for field, name in _PARAMETERS.items():
            if name in body.model_fields_set:
                options[field] = getattr(body, name)
        if body.seed is not None:
            options["seed"] = body.seed % 2**64  # OpenAI's may be negative
        if body.bad_words:
            options["ban"] = (body.ban or []) + _with_and_without_space(body.bad_words)
        if body.use_beam_search:
            options.setdefault("beams", options["samples"])
        if not body.do_sample:
            options["temperature"] = 0
        if body.ban_eos_token:
            options["min_new_tokens"] = context
        if any(limit and limit <= context for limit in (body.truncation_length, body.truncate_prompt_tokens)):
            options["truncate"] = True
        own = SamplingDefaults({"temperature": _OPENAI_TEMPERATURE, **defaults.options})
        return with_order(own.resolve(options | settled), self.uncomputed)


def parse_parameters(kind: type[Body], content: bytes) -> Parameters[Body]:
    given = json_object(content)
    foreign = (UNCOMPUTED | ORDER_PARAMETERS) - kind.model_fields.keys()
    uncomputed = {name: given.pop(name) for name in list(given) if name in foreign}
    values, spellings = in_our_terms(given)
    return Parameters(validated(kind, values, spellings), spellings, uncomputed)


def _with_and_without_space(words: list[Any]) -> list[str]:
    """vLLM's `bad_words` bans a word both at the start of a line and after another."""
    if not all(isinstance(word, str) and word.strip() for word in words):
        raise InputError(Given("ban", words), ", but it must be a list of words.")
    return [space + word.lstrip() for word in words for space in ("", " ")]
