"""transformers' generation_config.json, and the same keys in an old config.json."""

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
}
# Each key that changes the result and is not computed, with the values at which it does nothing.
_NOT_COMPUTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_new_tokens", "min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), ([], {})),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "exponential_decay_length_penalty"), ([],)),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "top_h", "max_time", "watermarking_config"), ()),
    "encoder_repetition_penalty": (1,),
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
        for key in ("do_sample", "max_new_tokens", *_OPTIONS, *_NOT_COMPUTED):
            value = config.fields.values.get(key)
            if value not in (None, _LIBRARY_DEFAULTS.get(key), *_NOT_COMPUTED.get(key, ())):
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
        return [key for key, value in self.values.items() if key in _NOT_COMPUTED and value not in _NOT_COMPUTED[key]]

    def require_computed(self) -> None:
        if keys := self.uncomputed_keys():
            settings = " and ".join(f"{key} is {brief(self.values[key])}" for key in keys)
            raise self._refusal(f"{settings}, which changes the result and which launch does not compute. Remove it.")

    def defaults(self) -> SamplingDefaults:
        fields = Fields(self.values)
        try:
            options = {option: _option(fields, key) for key, option in _OPTIONS.items() if key in self.values}
            if not fields.flag("do_sample", True):
                options["temperature"] = 0
            new_tokens = fields.integer("max_new_tokens") if "max_new_tokens" in self.values else None
            return SamplingDefaults(options, new_tokens)
        except InputError as error:
            raise self._refusal(*error.parts) from None

    def _refusal(self, *problem: Part) -> InputError:
        return InputError(
            f"{self.path}: ", *problem, " To run without these settings, add ", Option("generation_config", "none"), "."
        )


def _option(fields: Fields, key: str) -> Any:
    """The value that a key gives its sampling option."""
    option = _OPTIONS[key]
    value = fields.values[key]
    if key != "stop_strings":
        number = fields.number(key)
        value = int(number) if number.is_integer() else number
    try:
        SamplingParams.from_keywords({option: value})
    except InputError:
        fields.refuse(key, "a value that ", Option(option), " takes")
    return value
