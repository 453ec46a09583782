"""Turns a request's body into what the engine needs, within the server's limits."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from launcher.engine.sequence import Sequence
from launcher.sampling_params import MOST_ALTERNATIVES, SamplingDefaults, SamplingParams
from launcher.server.bodies import CompletionBody, parse_completion_body, parse_mtj_body
from launcher.server.errors import APIError, input_errors_named
from launcher.tokenizer.input_processor import InputProcessor
from launcher.util.validation import require_number

if TYPE_CHECKING:
    from launcher.engine.model import Model

MOST_COMPLETIONS = 128  # prompts times n
MOST_LOGPROBS = 1_000_000  # in one response
MOST_STOPS = 64
LONGEST_STOP = 1000
_MTJ_NEW_TOKENS = 256
_OPENAI_DEFAULTS = {"max_new_tokens": 16, "temperature": 1}

# The fields of SamplingParams that a request sets, each with its parameter's name.
_OPENAI_PARAMETERS = {
    "max_new_tokens": "max_tokens",
    "samples": "n",
    "temperature": "temperature",
    "top_p": "top_p",
    "seed": "seed",
    "stop": "stop",
    "logprobs": "logprobs",
    "top_k": "top_k",
    "repetition_penalty": "repetition_penalty",
    "ignore_eos": "ignore_eos",
    "truncate": "truncate",
}
_MTJ_PARAMETERS = {"temperature": "temp", "top_p": "top_p"}


@dataclass(frozen=True)
class CompletionRequest:
    """A checked request, with its prompts as token ids."""

    prompts: list[list[int]]
    processor: InputProcessor
    echo: bool = False
    alternatives: int = 0  # how many of the likeliest tokens each position lists
    stream: bool = False
    streams_usage: bool = False
    start_lengths: tuple[int, ...] = ()  # for each prompt, how many tokens the tokenizer put before its text
    prompt_cache_key: str | None = None

    def sequences(self, model: "Model", cache_scope: str) -> list[Sequence]:
        """A new sequence for each prompt and sample, in the order of the response's choices."""
        sequences = []
        for prompt in self.prompts:
            scored_from = 1 if self.echo else len(prompt)
            for sample in range(self.processor.params.samples):
                sequence = model.new_sequence(
                    prompt, sample, self.processor, scored_from, self.alternatives, cache_scope
                )
                sequences.append(sequence)
        return sequences


def parse_completion(content: bytes, model: "Model") -> CompletionRequest:
    """The request of OpenAI's `POST /v1/completions`."""
    body = parse_completion_body(content)
    alternatives = body.logprobs or 0
    with input_errors_named(_OPENAI_PARAMETERS):
        require_number("logprobs", alternatives, Integral, 0, MOST_ALTERNATIVES)
        params = _sampling_params(body, model.defaults)
        processor = model.input_processor(params)
        prompts = _prompts_in(body.prompt)
        _check_size(prompts, params)
        encoded = [processor.encode(prompt) for prompt in prompts]
    request = CompletionRequest(
        prompts=encoded,
        processor=processor,
        echo=body.echo,
        alternatives=alternatives,
        stream=body.stream,
        streams_usage=bool(body.stream_options.get("include_usage")),
        start_lengths=tuple(len(processor.start_of(prompt)) for prompt in prompts),
        prompt_cache_key=body.prompt_cache_key,
    )
    if params.logprobs:
        _check_logprob_count(request)
    return request


def parse_mtj_completion(content: bytes, model: "Model") -> CompletionRequest:
    """The request of mesh-transformer-jax's `POST /complete`, which never stops early and keeps a long text's end."""
    body = parse_mtj_body(content)
    options = {
        "temperature": body.temp,
        "top_p": body.top_p,
        "top_p_first": True,
        "max_new_tokens": min(_MTJ_NEW_TOKENS, model.plan.demand.context // 2),
        "samples": 1,
        "stop": (),
        "ignore_eos": True,
        "truncate": True,
    }
    with input_errors_named(_MTJ_PARAMETERS):
        processor = model.input_processor(model.defaults.resolve(options))
        return CompletionRequest([processor.encode(body.context)], processor)


def _sampling_params(body: CompletionBody, defaults: SamplingDefaults) -> SamplingParams:
    """The request's values, else the model's own, else OpenAI's defaults."""
    options: dict[str, Any] = {**_OPENAI_DEFAULTS, **defaults.options, "samples": 1}
    if defaults.new_tokens:  # the input processor knows it, and cuts it to the room that there is
        del options["max_new_tokens"]
    for field, parameter in _OPENAI_PARAMETERS.items():
        if parameter in body.model_fields_set:
            options[field] = getattr(body, parameter)
    options["logprobs"] = body.logprobs is not None  # the parameter is a count, and the field a switch
    if body.seed is not None:
        options["seed"] = body.seed % 2**64  # OpenAI's may be negative
    return SamplingParams.from_keywords(options)


def _prompts_in(prompt: object) -> list[object]:
    """The prompts that the `prompt` parameter holds. A list of token ids is one prompt."""
    if prompt == []:
        raise APIError(400, "prompt is an empty list. Give text, token ids, or a list of either.", "prompt")
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]


def _check_size(prompts: list[object], params: SamplingParams) -> None:
    count = len(prompts) * params.samples
    if count > MOST_COMPLETIONS:
        message = f"the request asks for {count:,} completions, but the limit is {MOST_COMPLETIONS}. Split it."
        raise APIError(413, message, "prompt" if len(prompts) > 1 else "n")
    if len(params.stop) > MOST_STOPS or any(len(stop) > LONGEST_STOP for stop in params.stop):
        raise APIError(413, f"give at most {MOST_STOPS} stop strings, of up to {LONGEST_STOP} characters each.", "stop")


def _check_logprob_count(request: CompletionRequest) -> None:
    positions = sum(request.processor.longest(len(prompt)) for prompt in request.prompts)
    if not request.echo:
        positions -= sum(len(prompt) for prompt in request.prompts)
    if positions * request.processor.params.samples * (request.alternatives + 1) > MOST_LOGPROBS:
        message = f"the response would list over {MOST_LOGPROBS:,} log-probabilities. Split the request."
        raise APIError(413, message, "logprobs")
