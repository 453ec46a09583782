"""Checks a request's JSON, and turns it into what the engine needs."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from launcher.engine.sequence import Sequence
from launcher.errors import InputError, Option, as_flag, brief, suggest
from launcher.sampling_params import MOST_ALTERNATIVES, SamplingParams
from launcher.server.errors import APIError
from launcher.tokenizer.input_processor import InputProcessor, PromptTooLong
from launcher.util.validation import require_number

if TYPE_CHECKING:
    from launcher.engine.model import Model

MOST_COMPLETIONS = 128  # prompts times n
MOST_LOGPROBS = 1_000_000  # in one answer
MOST_STOPS, LONGEST_STOP = 64, 1000
_MTJ_NEW_TOKENS = 256
_OPENAI_DEFAULTS = {"max_new_tokens": 16, "temperature": 1}

# Each parameter that is a field of Generation, with that field. The last four are our additions.
_FIELDS = {"max_tokens": "max_new_tokens", "n": "samples"} | {
    name: name
    for name in ("temperature", "top_p", "seed", "stop", "top_k", "repetition_penalty", "ignore_eos", "truncate")
}
_SWITCHES = ("echo", "stream", "ignore_eos", "truncate")
_NEUTRAL = {"best_of": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "suffix": ""}
_KNOWN = [*_FIELDS, "prompt", "echo", "stream", "stream_options", "logprobs", "model", "user", *_NEUTRAL]


@dataclass(frozen=True)
class CompletionRequest:
    prompts: list[list[int]]
    processor: InputProcessor
    echo: bool = False
    alternatives: int = 0
    stream: bool = False
    streams_usage: bool = False
    start_lengths: tuple[int, ...] = ()  # for each prompt, how many tokens the tokenizer put before its text

    def sequences(self, model: "Model") -> list[Sequence]:
        return [
            model.new_sequence(prompt, sample, self.processor, 1 if self.echo else len(prompt), self.alternatives)
            for prompt in self.prompts
            for sample in range(self.processor.params.samples)
        ]


def parse_completion(body: bytes, model: "Model") -> CompletionRequest:
    """Of OpenAI's `POST /v1/completions`."""
    given = _parameters(body)
    _refuse_what_is_not_honoured(given)
    for name in _SWITCHES:
        if not isinstance(given.get(name, False), bool):
            raise APIError(400, f"{name} is {brief(given[name])}, but it must be true or false.", name)
    options = {**_OPENAI_DEFAULTS, **model.defaults.options, "samples": 1}
    if model.defaults.new_tokens:  # the rules know it, and cut it to the room that there is
        del options["max_new_tokens"]
    options |= {_FIELDS[name]: given[name] for name in _FIELDS if name in given}
    if type(seed := given.get("seed")) is int:  # OpenAI's may be negative
        options["seed"] = seed % 2**64
    with _named_as({field: name for name, field in _FIELDS.items()} | {"logprobs": "logprobs"}):
        require_number("logprobs", alternatives := given.get("logprobs", 0), Integral, 0, MOST_ALTERNATIVES)
        params = SamplingParams.from_keywords(options | {"logprobs": "logprobs" in given})
        processor, prompts = model.input_processor(params), _listed(given.get("prompt", ""))
        _check_size(prompts, params)
        encoded = list(map(processor.encode, prompts))
    echo = given.get("echo", False)
    scored = params.samples * sum(processor.longest(len(each)) - (0 if echo else len(each)) for each in encoded)
    if params.logprobs and scored * (alternatives + 1) > MOST_LOGPROBS:
        raise APIError(
            413, f"the answer would list over {MOST_LOGPROBS:,} log-probabilities. Split the request.", "logprobs"
        )
    start_lengths = tuple(len(processor.start_of(prompt)) for prompt in prompts)
    return CompletionRequest(
        encoded, processor, echo, alternatives, given.get("stream", False), _streams_usage(given), start_lengths
    )


def parse_mtj_completion(body: bytes, model: "Model") -> CompletionRequest:
    """Of mesh-transformer-jax's `POST /complete`, which never stops early and keeps the end of a long text."""
    given, required = _parameters(body), ["context", "top_p", "temp"]
    if set(given) != set(required) or not isinstance(given["context"], str):
        raise APIError(400, f"the request has {brief(list(given))}. Give the text as context, with top_p and temp.")
    with _named_as({"temperature": "temp", "top_p": "top_p"}):
        count = min(_MTJ_NEW_TOKENS, model.plan.demand.context // 2)
        sampling = {"temperature": given["temp"], "top_p": given["top_p"], "top_p_first": True}
        fixed = {"max_new_tokens": count, "samples": 1, "stop": (), "ignore_eos": True, "truncate": True}
        processor = model.input_processor(model.defaults.resolve(fixed | sampling))
        return CompletionRequest([processor.encode(given["context"])], processor)


def _parameters(body: bytes) -> dict[str, Any]:
    """A null stands for the default."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise APIError(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise APIError(400, f"the body is {brief(parsed)}, but it must be a JSON object.")
    return {name: value for name, value in parsed.items() if value is not None}


def _refuse_what_is_not_honoured(given: dict[str, Any]) -> None:
    neutral = _NEUTRAL | ({"best_of": given["n"]} if "n" in given and given.get("best_of") == given["n"] else {})
    for name, value in given.items():
        if name not in _KNOWN:
            raise APIError(
                400, f"unknown parameter {brief(name)}. {suggest(name, _KNOWN)}", name[:80], "unknown_parameter"
            )
        if name in neutral and (value != neutral[name] or isinstance(value, bool)):
            message = f"{name} is {brief(value)}, but only {json.dumps(neutral[name])} is supported. Leave it out."
            raise APIError(400, message, name, "unsupported_parameter")


def _streams_usage(given: dict[str, Any]) -> bool:
    options = given.get("stream_options", {})
    if not isinstance(options, dict) or any(
        not isinstance(value, bool | None) or (value and name != "include_usage") for name, value in options.items()
    ):
        message = f'stream_options is {brief(options)}, but only {{"include_usage": true}} is supported.'
        raise APIError(400, message, "stream_options")
    return bool(options.get("include_usage"))


def _listed(prompt: object) -> list[object]:
    if prompt == []:
        raise APIError(400, "prompt is an empty list. Give text, token ids, or a list of either.", "prompt")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _check_size(prompts: list[object], params: SamplingParams) -> None:
    if (count := len(prompts) * params.samples) > MOST_COMPLETIONS:
        message = f"the request asks for {count:,} completions, but the limit is {MOST_COMPLETIONS}. Split it."
        raise APIError(413, message, "prompt" if len(prompts) > 1 else "n")
    if len(params.stop) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in params.stop):
        raise APIError(413, f"give at most {MOST_STOPS} stop strings, of up to {LONGEST_STOP} characters each.", "stop")


@contextlib.contextmanager
def _named_as(parameters: dict[str, str]) -> Iterator[None]:
    """Turns the engine's errors into the API's. `parameters` gives each option's name in the request."""

    def as_parameter(option: Option) -> str:
        if option.name not in parameters:  # it is for whoever starts the server
            return as_flag(option)
        name = parameters[option.name]
        return name if option.value is ... or option.value is True else f"{name} {option.value}"

    try:
        yield
    except InputError as error:
        message = error.message(as_parameter)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise APIError(400, message, parameters.get(error.option or "", "prompt"), code) from None
