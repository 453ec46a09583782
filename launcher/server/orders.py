"""Checks a request's JSON, and turns it into what the engine needs."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from launcher.checks.prompts import PromptRules, PromptTooLong
from launcher.engine.completion import Draft
from launcher.errors import InputError, brief, suggest
from launcher.options import MOST_ALTERNATIVES, Generation, require
from launcher.server.refusal import Refusal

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
class Order:
    prompts: list[list[int]]
    rules: PromptRules
    echo: bool = False
    alternatives: int = 0
    stream: bool = False
    streams_usage: bool = False
    start_lengths: Sequence[int] = ()  # for each prompt, how many tokens the tokenizer put before its text

    def drafts(self, model: "Model") -> list[Draft]:
        return [
            model.draft(prompt, sample, self.rules, 1 if self.echo else len(prompt), self.alternatives)
            for prompt in self.prompts
            for sample in range(self.rules.generation.samples)
        ]


def completion_order(body: bytes, model: "Model") -> Order:
    """Of OpenAI's `POST /v1/completions`."""
    given = _parameters(body)
    _refuse_what_is_not_honoured(given)
    for name in _SWITCHES:
        if not isinstance(given.get(name, False), bool):
            raise Refusal(400, f"{name} is {brief(given[name])}, but it must be true or false.", name)
    options = {**_OPENAI_DEFAULTS, **model.defaults.options, "samples": 1}
    if model.defaults.new_tokens:  # the rules know it, and cut it to the room that there is
        del options["max_new_tokens"]
    options |= {_FIELDS[name]: given[name] for name in _FIELDS if name in given}
    if type(seed := given.get("seed")) is int:  # OpenAI's may be negative
        options["seed"] = seed % 2**64
    with _named_as({field: name for name, field in _FIELDS.items()} | {"logprobs": "logprobs"}):
        require("logprobs", alternatives := given.get("logprobs", 0), Integral, 0, MOST_ALTERNATIVES)
        generation = Generation.from_keywords(options | {"logprobs": "logprobs" in given})
        rules, prompts = model.prompt_rules(generation), _listed(given.get("prompt", ""))
        _check_size(prompts, generation)
        encoded = list(map(rules.encode, prompts))
    echo = given.get("echo", False)
    scored = generation.samples * sum(rules.longest(len(each)) - (0 if echo else len(each)) for each in encoded)
    if generation.logprobs and scored * (alternatives + 1) > MOST_LOGPROBS:
        raise Refusal(
            413, f"the answer would list over {MOST_LOGPROBS:,} log-probabilities. Split the request.", "logprobs"
        )
    start_lengths = [len(rules.start_of(prompt)) for prompt in prompts]
    return Order(encoded, rules, echo, alternatives, given.get("stream", False), _streams_usage(given), start_lengths)


def mtj_order(body: bytes, model: "Model") -> Order:
    """Of mesh-transformer-jax's `POST /complete`, which never stops early and keeps the end of a long text."""
    given, required = _parameters(body), ["context", "top_p", "temp"]
    if set(given) != set(required) or not isinstance(given["context"], str):
        raise Refusal(400, f"the request has {brief(list(given))}. Give the text as context, with top_p and temp.")
    with _named_as({"temperature": "temp", "top_p": "top_p"}):
        count = min(_MTJ_NEW_TOKENS, model.plan.demand.context // 2)
        sampling = {"temperature": given["temp"], "top_p": given["top_p"], "top_p_first": True}
        fixed = {"max_new_tokens": count, "samples": 1, "stop": (), "ignore_eos": True, "truncate": True}
        rules = model.prompt_rules(model.defaults.resolve(fixed | sampling))
        return Order([rules.encode(given["context"])], rules)


def _parameters(body: bytes) -> dict[str, Any]:
    """A null stands for the default."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise Refusal(400, f"the body is {brief(parsed)}, but it must be a JSON object.")
    return {name: value for name, value in parsed.items() if value is not None}


def _refuse_what_is_not_honoured(given: dict[str, Any]) -> None:
    neutral = _NEUTRAL | ({"best_of": given["n"]} if "n" in given and given.get("best_of") == given["n"] else {})
    for name, value in given.items():
        if name not in _KNOWN:
            raise Refusal(
                400, f"unknown parameter {brief(name)}. {suggest(name, _KNOWN)}", name[:80], "unknown_parameter"
            )
        if name in neutral and (value != neutral[name] or isinstance(value, bool)):
            message = f"{name} is {brief(value)}, but only {json.dumps(neutral[name])} is supported. Leave it out."
            raise Refusal(400, message, name, "unsupported_parameter")


def _streams_usage(given: dict[str, Any]) -> bool:
    options = given.get("stream_options", {})
    if not isinstance(options, dict) or any(
        not isinstance(value, bool | None) or (value and name != "include_usage") for name, value in options.items()
    ):
        message = f'stream_options is {brief(options)}, but only {{"include_usage": true}} is supported.'
        raise Refusal(400, message, "stream_options")
    return bool(options.get("include_usage"))


def _listed(prompt: object) -> list[object]:
    if prompt == []:
        raise Refusal(400, "prompt is an empty list. Give text, token ids, or a list of either.", "prompt")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _check_size(prompts: list[object], generation: Generation) -> None:
    if (count := len(prompts) * generation.samples) > MOST_COMPLETIONS:
        message = f"the request asks for {count:,} completions, but the limit is {MOST_COMPLETIONS}. Split it."
        raise Refusal(413, message, "prompt" if len(prompts) > 1 else "n")
    if len(generation.stop) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in generation.stop):
        raise Refusal(413, f"give at most {MOST_STOPS} stop strings, of up to {LONGEST_STOP} characters each.", "stop")


@contextlib.contextmanager
def _named_as(parameters: dict[str, str]) -> Iterator[None]:
    """The engine's messages name command-line options. `parameters` gives each field's name in the request."""
    try:
        yield
    except InputError as error:
        names = {f"--{field.replace('_', '-')}": name for field, name in parameters.items()}
        message = re.sub(r"--[a-z-]+", lambda option: names.get(option[0], option[0]), str(error))
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise Refusal(400, message, names.get(str(error).split()[0], "prompt"), code) from None
