"""What a request asks of the sampler, checked once for the command line, Python and HTTP alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from launcher.errors import Given, InputError, Option, brief, suggest
from launcher.util.validation import require_number

DEFAULT_NEW_TOKENS = 128
DEFAULT_TEMPERATURE = 0.9
MOST_ALTERNATIVES = 20  # tokens that a score can list beside its own
MOST_BEAMS = 16
MOST_BIASES = 1024
MOST_BANNED_TOKENS = 2048  # in all the bans together
LONGEST_BAN = 1000  # characters
MOST_STOP_TOKENS = 32
LONGEST_NGRAM = 32
LARGEST_BIAS = 100  # OpenAI's
_LARGEST_COUNT = 2**31 - 1

Ban = str | Sequence[int]

# The kind, the least value and the greatest, of each field that is a number.
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, 0, _LARGEST_COUNT),
    "top_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 1000),
    "samples": (Integral, 1, _LARGEST_COUNT),
    "min_p": (Real, 0, 1),
    "typical_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "no_repeat_ngram": (Integral, 0, LONGEST_NGRAM),
    "min_new_tokens": (Integral, 0, _LARGEST_COUNT),
    "min_length": (Integral, 0, _LARGEST_COUNT),
    "top_logprobs": (Integral, 0, MOST_ALTERNATIVES),
    "beams": (Integral, 1, MOST_BEAMS),
    "length_penalty": (Real, -10, 10),
}


@dataclass(frozen=True)
class SamplingParams:
    """How to continue a prompt. docs/sampling.md describes each field as its option."""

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
    min_p: float = 0.0
    typical_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram: int = 0
    min_new_tokens: int = 0
    min_length: int = 0  # transformers' older key, which counts the prompt too
    ban: Sequence[Ban] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_token: Sequence[int] = ()
    top_logprobs: int = 0  # any number above 0 turns `logprobs` on
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False  # or "never", as in transformers
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_number("max_new_tokens", self.max_new_tokens, Integral, 0)
        if self.seed is not None:
            require_number("seed", self.seed, Integral, 0)
        for name, limits in _RANGES.items():
            require_number(name, getattr(self, name), *limits)
        self._check_switches()
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "ban", _bans(self.ban))
        object.__setattr__(self, "logit_bias", _biases(self.logit_bias))
        object.__setattr__(self, "stop_token", _stop_tokens(self.stop_token))
        if self.top_logprobs:
            object.__setattr__(self, "logprobs", True)
        self._check_grammar()
        self._check_beams()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "SamplingParams":
        """The parameters that these keywords name. None stands for a field's default."""
        known = [each.name for each in fields(cls)]
        for name in keywords.keys() - known:
            raise InputError(f"unknown option {brief(name)}. {suggest(name, known)}")
        given = {name: value for name, value in keywords.items() if value is not None}
        if _is_above(given.get("beams"), 1):
            given.setdefault("temperature", 0)
        return cls(**given)

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def has_logits_processors(self) -> bool:
        """Whether anything but the repetition penalty changes the logits."""
        counts = self.presence_penalty or self.frequency_penalty or self.no_repeat_ngram
        rules = self.ban or self.logit_bias or self.min_new_tokens or self.min_length
        return bool(counts or rules or self.has_grammar)

    def _check_switches(self) -> None:
        if isinstance(self.logprobs, Integral) and not isinstance(self.logprobs, bool):
            raise InputError(
                Given("logprobs", self.logprobs),
                ", but it must be true or false. To list the likeliest tokens, use ",
                Option("top_logprobs"),
                ".",
            )
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is bool and value not in (True, False):  # or the text "false" would count as true
                raise InputError(Given(each.name, value), ", but it must be true or false.")
        if self.early_stopping not in (True, False, "never"):
            raise InputError(Given("early_stopping", self.early_stopping), ", but it must be true, false or 'never'.")

    def _check_grammar(self) -> None:
        if not isinstance(self.json_schema, Mapping | None):
            raise InputError(Given("json_schema", self.json_schema), ", but it must be a JSON object.")
        if not isinstance(self.regex, str | None):
            raise InputError(Given("regex", self.regex), ", but it must be text.")
        if self.json_schema is not None and self.regex is not None:
            raise InputError(Option("regex"), " cannot be combined with ", Option("json_schema"), ". Give one.")
        if self.has_grammar and self.ignore_eos:
            raise InputError(
                Option("ignore_eos"), " would go on past the end of a schema or regular expression. Leave it out."
            )

    def _check_beams(self) -> None:
        if self.beams == 1:
            return
        if self.temperature > 0:
            raise InputError(
                Given("temperature", self.temperature),
                ", but a search with ",
                Option("beams", self.beams),
                " draws nothing at random. Leave one of them out.",
            )
        if self.samples > self.beams:
            raise InputError(
                Given("samples", self.samples),
                ", but a search with ",
                Option("beams", self.beams),
                f" ends with only {self.beams} completions. Ask for fewer, or for more beams.",
            )


@dataclass(frozen=True)
class SamplingDefaults:
    """A model's own values for the options that a user leaves out."""

    options: Mapping[str, Any] = field(default_factory=dict)  # by the fields of SamplingParams
    new_tokens: int | None = None  # unlike an option, it gives way to the room in the context

    def resolve(self, keywords: Mapping[str, Any]) -> SamplingParams:
        """The user's keywords, with these defaults for those that are absent or None. Bans and biases add up."""
        merged = {**keywords, **self._in_force(keywords)}
        if "ban" in self.options and keywords.get("ban") is not None:
            merged["ban"] = _bans(self.options["ban"]) + _bans(keywords["ban"])
        if "logit_bias" in self.options and keywords.get("logit_bias") is not None:
            merged["logit_bias"] = {**self.options["logit_bias"], **_biases(keywords["logit_bias"])}
        return SamplingParams.from_keywords(merged)

    def taken(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that `keywords` leave in force."""
        own = self._in_force(keywords)
        if self.new_tokens and keywords.get("max_new_tokens") is None:
            own["max_new_tokens"] = self.new_tokens
        return own

    def _in_force(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Beams and a temperature exclude each other, so the user's choice of one sets aside a default of the other."""
        own = {
            name: value
            for name, value in self.options.items()
            if keywords.get(name) is None or name in ("ban", "logit_bias")
        }
        if _is_above(keywords.get("temperature"), 0):
            own.pop("beams", None)
        if _is_above(own.get("beams", keywords.get("beams")), 1):
            own.pop("temperature", None)
        if keywords.get("min_new_tokens") is not None:  # as in transformers
            own.pop("min_length", None)
        return own


def _is_above(value: Any, bound: int) -> bool:
    """Whether a value that is not yet checked is a number above the bound."""
    return isinstance(value, Real) and not value <= bound


def _is_token_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= _LARGEST_COUNT


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list | tuple | range) and all(map(_is_token_id, value))


def _require_at_most(option: str, count: int, most: int, things: str) -> None:
    if count > most:
        raise InputError(Option(option), f" has {count:,} {things}, but the limit is {most:,}. Give fewer.")


def _stop_strings(given: Any) -> tuple[str, ...]:
    stops = [given] if isinstance(given, str) else given
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(Given("stop", given), ", but each stop string must be text, and not empty.")
    return tuple(stops)


def _stop_tokens(given: Any) -> tuple[int, ...]:
    tokens = [given] if _is_token_id(given) else given
    if not _are_token_ids(tokens):
        raise InputError(Given("stop_token", given), ", but it must be a list of token ids.")
    _require_at_most("stop_token", len(tokens), MOST_STOP_TOKENS, "ids")
    return tuple(map(int, tokens))


def _bans(given: Any) -> tuple[Ban, ...]:
    bans = [given] if isinstance(given, str) else given
    if not isinstance(bans, list | tuple):
        raise InputError(Given("ban", given), ", but it must be a list of texts, or of lists of token ids.")
    _require_at_most("ban", len(bans), MOST_BANNED_TOKENS, "entries")
    checked: list[Ban] = []
    for ban in bans:
        if isinstance(ban, str) and 0 < len(ban) <= LONGEST_BAN:
            checked.append(ban)
        elif _are_token_ids(ban) and ban:
            checked.append(tuple(map(int, ban)))
        else:
            raise InputError(
                Option("ban"),
                f" holds {brief(ban)}, but each ban must be a text of 1 to {LONGEST_BAN:,} characters, or a list of "
                "token ids that is not empty.",
            )
    return tuple(checked)


def _biases(given: Any) -> dict[int, float]:
    """The biases by token id. An id may be given as digits, as it must in JSON."""
    if not isinstance(given, Mapping):
        raise InputError(Given("logit_bias", given), ", but it must map token ids to numbers.")
    _require_at_most("logit_bias", len(given), MOST_BIASES, "ids")
    biases = {}
    for key, bias in given.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 10
        if not (is_digits or _is_token_id(key)):
            raise InputError(Option("logit_bias"), f" has the key {brief(key)}, but each must be a token id.")
        is_number = isinstance(bias, Real) and not isinstance(bias, bool)
        if not (is_number and (abs(bias) <= LARGEST_BIAS or bias == -math.inf)):
            raise InputError(
                Option("logit_bias"),
                f" gives the token {key} {brief(bias)}, but a bias must be a number from {-LARGEST_BIAS} to "
                f"{LARGEST_BIAS}, or -inf.",
            )
        biases[int(key)] = float(bias)
    return biases
