"""Turns a request's body into what the engine needs, within the server's limits."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from launcher.engine.sequence import Sequence
from launcher.errors import brief
from launcher.sampling_params import MOST_ALTERNATIVES, SamplingParams
from launcher.server.bodies import ChatBody, CompletionBody, GenerationBody, MtjBody
from launcher.server.errors import APIError, input_errors_named
from launcher.server.json_bodies import json_object, validated
from launcher.server.parameters import Parameters
from launcher.server.served_model import ServedModel
from launcher.server.uncomputed import require_idle, require_own_start
from launcher.tokenizer.input_processor import InputProcessor
from launcher.util.validation import require_number

if TYPE_CHECKING:
    from launcher.engine.model import Model

MOST_COMPLETIONS = 128  # prompts times n
MOST_LOGPROBS = 1_000_000  # in one response
MOST_STOPS = 64
LONGEST_STOP = 1000
_OPENAI_NEW_TOKENS = 16
_MTJ_NEW_TOKENS = 256
_MTJ_PARAMETERS = {"temperature": "temp", "top_p": "top_p"}


@dataclass(frozen=True)
class CompletionRequest:
    """A checked request, with its prompts as token ids."""

    prompts: list[list[int]]
    processor: InputProcessor
    body: GenerationBody
    start_lengths: tuple[int, ...] = (0,)  # for each prompt, how many tokens the tokenizer put before its text

    @property
    def echo(self) -> bool:
        return isinstance(self.body, CompletionBody) and self.body.echo

    def sequences(self, model: "Model", cache_scope: str) -> list[Sequence]:
        """A new sequence for each prompt and sample, in the order of the response's choices."""
        sequences = []
        for prompt in self.prompts:
            scored_from = 1 if self.echo else len(prompt)
            for sample in range(self.processor.params.samples):
                sequences.append(
                    model.new_sequence(prompt, sample, self.processor, scored_from, cache_scope=cache_scope)
                )
        return sequences


def completion_request(parameters: Parameters[CompletionBody], served: ServedModel) -> CompletionRequest:
    """The request of OpenAI's `POST /v1/completions`."""
    body = parameters.body
    defaults = served.model.defaults
    settled: dict[str, Any] = {}
    if body.max_tokens is None and not defaults.new_tokens:
        settled["max_new_tokens"] = _OPENAI_NEW_TOKENS
    with parameters.errors_named("prompt"):
        if body.logprobs is not None:  # here it is a count
            require_number("logprobs", body.logprobs, Integral, 0, MOST_ALTERNATIVES)
            settled["logprobs"] = True
            settled["top_logprobs"] = body.top_logprobs or body.logprobs
        params = parameters.sampling_params(defaults, served.real_context, **settled)
        return _checked_request(parameters, prompts_in("prompt", body.prompt), params, served.model)


def chat_request(parameters: Parameters[ChatBody], prompt: list[int], served: ServedModel) -> CompletionRequest:
    """The request of OpenAI's `POST /v1/chat/completions`, whose messages have become `prompt`."""
    body = parameters.body
    defaults = served.model.defaults
    settled: dict[str, Any] = {"logprobs": body.logprobs}
    room = min(served.real_context, body.truncation_length or served.real_context) - len(prompt)
    if body.max_tokens is None and not defaults.new_tokens and room > 0 and prompt:
        settled["max_new_tokens"] = room
    with parameters.errors_named("messages"):
        params = parameters.sampling_params(defaults, served.real_context, **settled)
        return _checked_request(parameters, [prompt], params, served.model)


def mtj_request(content: bytes, model: "Model") -> CompletionRequest:
    """The request of mesh-transformer-jax's `POST /complete`, which never stops early and keeps a long text's end."""
    given = json_object(content)
    if given.keys() != MtjBody.model_fields.keys() or not isinstance(given["context"], str):
        raise APIError(400, f"the request has {brief(list(given))}. Give the text as context, with top_p and temp.")
    body = validated(MtjBody, given, {})
    options = {
        "temperature": body.temp,
        "top_p": body.top_p,
        "top_p_first": True,
        "max_new_tokens": min(_MTJ_NEW_TOKENS, model.plan.demand.context // 2),
        "samples": 1,
        "beams": 1,
        "stop": (),
        "ignore_eos": True,
        "truncate": True,
    }
    with input_errors_named(_MTJ_PARAMETERS):
        processor = model.input_processor(model.defaults.resolve(options))
        return CompletionRequest([processor.encode(body.context)], processor, GenerationBody())


def prompts_in(parameter: str, value: object) -> list[object]:
    """The prompts that a parameter holds. A list of token ids is one prompt."""
    if value == []:
        raise APIError(400, f"{parameter} is an empty list. Give text, token ids, or a list of either.", parameter)
    if isinstance(value, list) and isinstance(value[0], str | list):
        return value
    return [value]


def _checked_request(
    parameters: Parameters[GenerationBody], prompts: list[object], params: SamplingParams, model: "Model"
) -> CompletionRequest:
    body = parameters.body
    _check_size(prompts, params)
    processor = model.input_processor(params)
    start_lengths = tuple(len(processor.start_of(prompt)) for prompt in prompts)
    encoded = [
        _within_clients_limit(processor.encode(prompt), start_length, body, params)
        for prompt, start_length in zip(prompts, start_lengths, strict=True)
    ]
    require_idle(parameters.uncomputed, params, processor.longest(max(map(len, encoded))))
    is_chat = isinstance(body, ChatBody)
    if any(start_lengths) or (is_chat and model.vocabulary.start_tokens):
        require_own_start(parameters.uncomputed, is_chat)
    request = CompletionRequest(encoded, processor, body, start_lengths)
    if params.logprobs:
        _check_logprob_count(request)
    return request


def _within_clients_limit(
    prompt: list[int], start_length: int, body: GenerationBody, params: SamplingParams
) -> list[int]:
    """The prompt's start tokens, and as much of its end as the client wants the model to see."""
    room = body.truncate_prompt_tokens or len(prompt)
    if body.truncation_length:
        room = min(room, body.truncation_length - (params.max_new_tokens or 0))
    if room >= len(prompt):
        return prompt
    if room <= start_length:
        raise APIError(400, "truncation leaves no room for the prompt. Raise its limit, or ask for fewer tokens.")
    return prompt[:start_length] + prompt[start_length - room :]


def _check_size(prompts: list[object], params: SamplingParams) -> None:
    count = len(prompts) * max(params.samples, params.beams)
    if count > MOST_COMPLETIONS:
        message = f"the request asks for {count:,} completions, but the limit is {MOST_COMPLETIONS}. Split it."
        raise APIError(413, message, "prompt" if len(prompts) > 1 else "n")
    if len(params.stop) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in params.stop):
        raise APIError(413, f"give at most {MOST_STOPS} stop strings, of up to {LONGEST_STOP} characters each.", "stop")


def _check_logprob_count(request: CompletionRequest) -> None:
    params = request.processor.params
    positions = sum(request.processor.longest(len(prompt)) for prompt in request.prompts)
    if not request.echo:
        positions -= sum(len(prompt) for prompt in request.prompts)
    if positions * params.samples * (params.top_logprobs + 1) > MOST_LOGPROBS:
        message = f"the response would list over {MOST_LOGPROBS:,} log-probabilities. Split the request."
        raise APIError(413, message, "logprobs")
