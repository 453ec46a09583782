"""What a user can ask for, checked once for the command line and for Python alike."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from launcher.errors import InputError, brief, suggest
from launcher.storage import PRECISIONS

DEFAULT_NEW_TOKENS = 128
DEFAULT_TEMPERATURE = 0.9
MOST_ALTERNATIVES = 20  # tokens that a score can list beside its own
_LARGEST_COUNT = 2**31 - 1


def require(option: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most or value == math.inf:  # type: ignore[operator]
        number = "a whole number" if kind is Integral else "a number"
        limits = f"of {least} or more" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"--{option} is {brief(value)}, but it must be {number} {limits}.")


def seconds_setting(name: str, default: float) -> float:
    asked = os.environ.get(name)
    if asked and not (re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", asked) and float(asked)):
        raise InputError(f"{name} is {brief(asked)}. Set it to a positive number of seconds, or unset it.")
    return float(asked or default)


@dataclass(frozen=True)
class ModelOptions:
    config: str
    checkpoint: str | None = None
    step: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    adapter: str | None = None
    generation_config: str = "auto"

    def __post_init__(self) -> None:
        if self.adapter not in (None, "none"):
            raise InputError(
                f"--adapter is {brief(self.adapter)}, but launch does not apply adapters, so it takes only none. "
                "Merge the adapter into its base with peft's merge_and_unload."
            )
        if self.generation_config not in ("auto", "none"):
            raise InputError(f"--generation-config is {brief(self.generation_config)}, but it must be auto or none.")


@dataclass(frozen=True)
class RunOptions:
    precision: str = "auto"
    devices: str = "auto"
    mesh: str | None = None
    batch: int | None = None
    context: int | None = None
    wait: float = 0  # seconds, for a busy accelerator
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(
                f"--precision {brief(self.precision)} is not available. Use one of: {', '.join(PRECISIONS)}."
            )
        self._check_processes()
        require("wait", self.wait, Real, 0)
        if self.batch is not None:
            require("batch", self.batch, Integral, 1, 4096)
        if self.context is not None:
            require("context", self.context, Integral, 1)

    def _check_processes(self) -> None:
        if (self.coordinator, self.process_id) == (None, None) and self.processes in (None, 1):
            return
        if self.coordinator is None or self.processes is None or self.process_id is None:
            raise InputError("--coordinator, --processes and --process-id belong together. Give all three.")
        require("processes", self.processes, Integral, 1, 4096)
        require("process-id", self.process_id, Integral, 0, self.processes - 1)
        address = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", self.coordinator)
        if not (address and 0 < int(address[2]) < 65536):
            raise InputError(f"--coordinator is {brief(self.coordinator)}, but it must be process 0's HOST:PORT.")


@dataclass(frozen=True)
class Generation:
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
            require("max-new-tokens", self.max_new_tokens, Integral, 0)
        if self.seed is not None:
            require("seed", self.seed, Integral, 0)
        require("temperature", self.temperature, Real, 0)
        require("top-k", self.top_k, Integral, 0, _LARGEST_COUNT)
        require("top-p", self.top_p, Real, 0, 1)
        require("repetition-penalty", self.repetition_penalty, Real, 0.001, 1000)
        require("samples", self.samples, Integral, 1, _LARGEST_COUNT)
        for name in (each.name for each in fields(self) if each.type is bool):
            if getattr(self, name) not in (True, False):  # or the text "false" would count as true
                raise InputError(f"{name} is {brief(getattr(self, name))}, but it must be true or false.")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError(f"--stop is {brief(self.stop)}, but each stop string must be text, and not empty.")
        object.__setattr__(self, "stop", tuple(stops))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Generation":
        """None stands for a field's default."""
        known = [each.name for each in fields(cls)]
        for name in keywords.keys() - known:
            raise InputError(f"unknown option {brief(name)}. {suggest(name, known)}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})


@dataclass(frozen=True)
class GenerationDefaults:
    """A model's own values for the options that a user leaves out."""

    options: Mapping[str, Any] = field(default_factory=dict)  # by the fields of Generation
    new_tokens: int | None = None  # unlike an option, it gives way to the room in the context

    def resolve(self, keywords: Mapping[str, Any]) -> Generation:
        """None stands for an option that was left out."""
        left_out = {name: value for name, value in self.options.items() if keywords.get(name) is None}
        return Generation.from_keywords({**keywords, **left_out})

    def taken(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Those that `keywords` leave in force."""
        own = dict(self.options)
        if self.new_tokens:
            own["max_new_tokens"] = self.new_tokens
        return {name: value for name, value in own.items() if keywords.get(name) is None}
