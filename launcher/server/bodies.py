"""The JSON bodies that the server takes: their keys and types. SamplingParams checks the ranges."""

import json
from itertools import islice
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from launcher.errors import brief, suggest
from launcher.server.errors import APIError

# A field's description is the rule that a client is told when its value is refused.
Integer = Annotated[int | None, Field(description="it must be a whole number")]
Number = Annotated[int | float | None, Field(description="it must be a number")]
Text = Annotated[str | None, Field(description="it must be text")]
Switch = Annotated[bool, Field(description="it must be true or false")]
Stop = Annotated[str | list[Any] | None, Field(description="each stop string must be text, and not empty")]
StreamOptions = Annotated[dict[str, bool | None], Field(description='only {"include_usage": true} is supported')]

_UNSUPPORTED = ("best_of", "frequency_penalty", "presence_penalty", "logit_bias", "suffix")


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


class CompletionBody(_Body):
    """The body of OpenAI's `POST /v1/completions`. None leaves a value to the model or to OpenAI's default."""

    prompt: Any = ""  # InputProcessor checks it, as for every other interface
    max_tokens: Integer = None
    n: Integer = None
    temperature: Number = None
    top_p: Number = None
    seed: Integer = None
    stop: Stop = None
    logprobs: Integer = None
    echo: Switch = False
    stream: Switch = False
    stream_options: StreamOptions = Field(default_factory=dict)
    model: Any = None
    user: Any = None
    prompt_cache_key: Text = None

    # Our additions.
    top_k: Integer = None
    repetition_penalty: Number = None
    ignore_eos: Switch = False
    truncate: Switch = False

    # Clients send these unasked, so each is taken with the one value that changes nothing.
    best_of: Any = 1
    frequency_penalty: Any = 0
    presence_penalty: Any = 0
    logit_bias: Any = Field(default={})
    suffix: Any = ""

    @field_validator("stream_options")
    @classmethod
    def _only_usage_is_on(cls, options: dict[str, bool | None]) -> dict[str, bool | None]:
        if any(is_on and name != "include_usage" for name, is_on in options.items()):
            raise ValueError("another option is on")
        return options


class MtjBody(_Body):
    """The body of mesh-transformer-jax's `POST /complete`."""

    context: str
    top_p: Number
    temp: Number


class TokenizeBody(_Body):
    """The body of vLLM's `POST /tokenize`."""

    prompt: str = Field(description="it must be text")
    add_special_tokens: Switch = True
    return_token_strs: Switch = False
    model: Any = None


class DetokenizeBody(_Body):
    """The body of vLLM's `POST /detokenize`."""

    tokens: list[Any] = Field(description="it must be a list of token ids")
    model: Any = None


Body = TypeVar("Body", bound=_Body)


def parse_body(kind: type[Body], content: bytes) -> Body:
    given = _json_object(content)
    try:
        return _validated(kind, given)
    except ValidationError as error:
        known = kind.model_fields
        for name in given:
            if name not in known:
                message = f"unknown parameter {brief(name)}. {suggest(name, known)}"
                raise APIError(400, message, name[:80], "unknown_parameter") from None
        raise _wrong_value(kind, given, error) from None


def parse_completion_body(content: bytes) -> CompletionBody:
    body = parse_body(CompletionBody, content)
    _refuse_unsupported(body)
    return body


def parse_mtj_body(content: bytes) -> MtjBody:
    given = _json_object(content)
    try:
        return _validated(MtjBody, given)
    except ValidationError as error:
        if given.keys() == MtjBody.model_fields.keys() and _field_at_fault(error) != "context":
            raise _wrong_value(MtjBody, given, error) from None
        message = f"the request has {brief(list(given))}. Give the text as context, with top_p and temp."
        raise APIError(400, message) from None


def _json_object(content: bytes) -> dict[str, Any]:
    """The body's keys and values, without the nulls, which stand for defaults."""
    try:
        parsed = json.loads(content)  # pydantic's own parser refuses lone surrogates and nests less deep
    except (ValueError, RecursionError) as error:
        raise APIError(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise APIError(400, f"the body is {brief(parsed)}, but it must be a JSON object.")
    return {name: value for name, value in parsed.items() if value is not None}


def _validated(kind: type[Body], given: dict[str, Any]) -> Body:
    # One key more than there are fields is enough to be refused, and pydantic would make an error for each.
    first_keys = dict(islice(given.items(), len(kind.model_fields) + 1))
    return kind.model_validate(first_keys)


def _field_at_fault(error: ValidationError) -> str:
    return str(error.errors()[0]["loc"][0])


def _wrong_value(kind: type[_Body], given: dict[str, Any], error: ValidationError) -> APIError:
    name = _field_at_fault(error)
    rule = kind.model_fields[name].description
    if name not in given:
        return APIError(400, f"{name} is missing, and {rule}.", name)
    return APIError(400, f"{name} is {brief(given[name])}, but {rule}.", name)


def _refuse_unsupported(body: CompletionBody) -> None:
    for name in _UNSUPPORTED:
        value = getattr(body, name)
        neutral = CompletionBody.model_fields[name].default
        if name == "best_of" and value == body.n:  # the best n of n are all of them
            neutral = body.n
        if value != neutral or isinstance(value, bool):
            message = f"{name} is {brief(value)}, but only {json.dumps(neutral)} is supported. Leave it out."
            raise APIError(400, message, name, "unsupported_parameter")
