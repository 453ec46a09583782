"""What a request asks of the sampler, checked once for the command line, Python and HTTP alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from launcher.errors import Given, InputError, brief, suggest
from launcher.util.validation import require_number

DEFAULT_NEW_TOKENS = 128
DEFAULT_TEMPERATURE = 0.9
MOST_ALTERNATIVES = 20  # tokens that a score can list beside its own
_LARGEST_COUNT = 2**31 - 1


@dataclass(frozen=True)
class SamplingParams:
    """How to continue a prompt. docs/predict.md describes each field as its option."""

    max_new_tokens: int | None = None  # None is the default, or as many as the context has room for
    temperature: float = DEFAULT_TEMPERATURE
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    samples: int = 1
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    truncate: bool = False
    logprobs: bool = False
    no_speculation: bool = False
    entmax: bool = False  # gpt-neo's --entmax_sampling, which takes the place of the softmax
    top_p_first: bool = False  # before the temperature, as in mesh-transformer-jax

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_number("max_new_tokens", self.max_new_tokens, Integral, 0)
        if self.seed is not None:
            require_number("seed", self.seed, Integral, 0)
        require_number("temperature", self.temperature, Real, 0)
        require_number("top_k", self.top_k, Integral, 0, _LARGEST_COUNT)
        require_number("top_p", self.top_p, Real, 0, 1)
        require_number("repetition_penalty", self.repetition_penalty, Real, 0.001, 1000)
        require_number("samples", self.samples, Integral, 1, _LARGEST_COUNT)
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is bool and value not in (True, False):  # or the text "false" would count as true
                raise InputError(Given(each.name, value), ", but it must be true or false.")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError(Given("stop", self.stop), ", but each stop string must be text, and not empty.")
        object.__setattr__(self, "stop", tuple(stops))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "SamplingParams":
        """The parameters that these keywords name. None stands for a field's default."""
        known = [each.name for each in fields(cls)]
        for name in keywords.keys() - known:
            raise InputError(f"unknown option {brief(name)}. {suggest(name, known)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})


@dataclass(frozen=True)
class SamplingDefaults:
    """A model's own values for the options that a user leaves out."""

    options: Mapping[str, Any] = field(default_factory=dict)  # by the fields of SamplingParams
    new_tokens: int | None = None  # unlike an option, it gives way to the room in the context

    def resolve(self, keywords: Mapping[str, Any]) -> SamplingParams:
        """The user's keywords, with these defaults for those that are absent or None."""
        left_out = {name: value for name, value in self.options.items() if keywords.get(name) is None}
        return SamplingParams.from_keywords({**keywords, **left_out})

    def taken(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that `keywords` leave in force."""
        own = dict(self.options)
        if self.new_tokens:
            own["max_new_tokens"] = self.new_tokens
        return {name: value for name, value in own.items() if keywords.get(name) is None}
