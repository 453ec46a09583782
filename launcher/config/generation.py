"""transformers' generation_config.json, and the same keys in an old config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.config.fields import Config, Fields
from launcher.config.files import MOST_CONFIG_BYTES, read_mapping
from launcher.errors import InputError, Option, Part, brief
from launcher.sampling_params import SamplingDefaults, SamplingParams

GENERATION_CONFIG = "generation_config.json"

# Each key that gives a default, with the option that it is for.
_OPTIONS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "num_return_sequences": "samples",
    "stop_strings": "stop",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "min_new_tokens": "min_new_tokens",
    "min_length": "min_length",
    "bad_words_ids": "ban",
    "num_beams": "beams",
    "length_penalty": "length_penalty",
    "early_stopping": "early_stopping",
}
_NOT_NUMBERS = ("stop_strings", "bad_words_ids", "early_stopping")
_BIASES = ("sequence_bias", "suppress_tokens")  # both become the logit bias
# Each key that changes the result and is not computed, with the values at which it does nothing.
_NOT_COMPUTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    "begin_suppress_tokens": ([], {}),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "exponential_decay_length_penalty"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "max_time", "watermarking_config"), ()),
}
_NOT_COMPUTED_WITH_BEAMS = ("do_sample", "renormalize_logits")
# Each key that is computed, with the values at which it gives no default, since it does nothing.
_IDLE: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "typical_p", "length_penalty"), (1,)),
    **dict.fromkeys(("min_new_tokens", "min_p", "no_repeat_ngram_size", "early_stopping"), (0,)),
    **dict.fromkeys(("bad_words_ids", *_BIASES), ([], {})),
    "min_length": (0, 1),  # it counts the prompt
}
# Old versions of transformers wrote these into every config.json, where they are therefore nobody's choice.
_LIBRARY_DEFAULTS = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
    "num_return_sequences": 1,
}


@dataclass(frozen=True)
class GenerationConfig:
    """A model's own settings, as transformers spells them."""

    path: Any = None
    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Any) -> "GenerationConfig":
        values = read_mapping(path, MOST_CONFIG_BYTES)
        return cls(path, {key: value for key, value in values.items() if value is not None})

    @classmethod
    def within(cls, config: Config) -> "GenerationConfig":
        """The keys of a config.json from before generation_config.json that somebody chose."""
        chosen = {}
        for key in ("do_sample", "max_new_tokens", *_OPTIONS, *_BIASES, *_NOT_COMPUTED):
            value = config.fields.values.get(key)
            if value not in (None, _LIBRARY_DEFAULTS.get(key), *_IDLE.get(key, ()), *_NOT_COMPUTED.get(key, ())):
                chosen[key] = value
        return cls(config.path, chosen)

    @property
    def is_derived(self) -> bool:
        """Whether transformers made it from a config.json, with no choice by the model's author."""
        return bool(self.values.get("_from_model_config"))

    @property
    def end_tokens(self) -> tuple[int, ...] | None:
        try:
            return Fields(self.values).token_ids("eos_token_id")
        except InputError as error:
            raise self._refusal(*error.parts) from None

    def uncomputed_keys(self) -> list[str]:
        """The keys that would change the result and that launch does not compute."""
        keys = [key for key, value in self.values.items() if key in _NOT_COMPUTED and value not in _NOT_COMPUTED[key]]
        if self._is_set("num_beams") and any(map(self.values.get, _NOT_COMPUTED_WITH_BEAMS)):
            keys += ["num_beams", *filter(self.values.get, _NOT_COMPUTED_WITH_BEAMS)]
        if self._is_set("sequence_bias") and _single_token_biases(self.values["sequence_bias"]) is None:
            keys.append("sequence_bias")
        return keys

    def require_computed(self) -> None:
        if keys := self.uncomputed_keys():
            settings = " and ".join(f"{key} is {brief(self.values[key])}" for key in keys)
            raise self._refusal(f"{settings}, which changes the result and which launch does not compute. Remove it.")

    def defaults(self) -> SamplingDefaults:
        fields = Fields(self.values)
        try:
            options = {option: _option(fields, key) for key, option in _OPTIONS.items() if self._is_set(key)}
            if "min_new_tokens" in self.values:  # as in transformers, where it replaces the older key
                options.pop("min_length", None)
            if biases := self._biases(fields):
                options["logit_bias"] = biases
            if not fields.flag("do_sample", True):
                options["temperature"] = 0
            new_tokens = fields.integer("max_new_tokens") if "max_new_tokens" in self.values else None
            return SamplingDefaults(options, new_tokens)
        except InputError as error:
            raise self._refusal(*error.parts) from None

    def _is_set(self, key: str) -> bool:
        return key in self.values and self.values[key] not in _IDLE.get(key, ())

    def _biases(self, fields: Fields) -> dict[int, float]:
        biases: dict[int, float] = {}
        if self._is_set("sequence_bias"):
            biases |= _single_token_biases(self.values["sequence_bias"]) or {}
            _require_taken(fields, "sequence_bias", "logit_bias", biases)
        if self._is_set("suppress_tokens"):
            biases |= dict.fromkeys(fields.token_ids("suppress_tokens") or (), -math.inf)
            _require_taken(fields, "suppress_tokens", "logit_bias", biases)
        return biases

    def _refusal(self, *problem: Part) -> InputError:
        return InputError(
            f"{self.path}: ", *problem, " To run without these settings, add ", Option("generation_config", "none"), "."
        )


def _option(fields: Fields, key: str) -> Any:
    """The value that a key gives its sampling option."""
    value = fields.values[key]
    if key not in _NOT_NUMBERS:
        number = fields.number(key)
        value = int(number) if number.is_integer() else number
    _require_taken(fields, key, _OPTIONS[key], value)
    return value


def _require_taken(fields: Fields, key: str, option: str, value: Any) -> None:
    try:
        SamplingParams.from_keywords({option: value})
    except InputError:
        fields.refuse(key, "a value that ", Option(option), " takes")


def _single_token_biases(sequence_bias: Any) -> dict[int, float] | None:
    """The bias of each token, from [[[id], bias], ...], or None if the value has another form or a longer sequence."""
    try:
        return {token: bias for (token,), bias in sequence_bias}
    except (TypeError, ValueError):
        return None
