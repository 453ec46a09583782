"""Typed reading of a config's keys, with errors that name the file, the key and the rule."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn, TypeVar

from launcher.errors import InputError, Part, brief, suggest
from launcher.spec import ModelSpec

T = TypeVar("T")
MOST_LAYERS = 4096
LARGEST_SIZE = 2**24
_SIZE_KEYS = {
    "width": ("width", "hidden_size", "n_embd", "d_model"),
    "heads": ("heads", "num_attention_heads", "num_heads", "n_head", "n_heads"),
}


@dataclass(frozen=True)
class Fields:
    """A config's keys and values. A key set to null counts as absent. A default of None makes a key required."""

    values: Mapping[str, Any]

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE) -> int:
        value = self._get(key, default)
        number = _as_number(value)
        if not (number.is_integer() and least <= number <= most):
            self.refuse(key, f"a whole number from {least} to {most:,}")
        return int(number)

    def positive(self, key: str, default: float) -> float:
        number = _as_number(self._get(key, default))
        if not 0 < number < math.inf:
            self.refuse(key, "a positive number")
        return number

    def number(self, key: str) -> float:
        number = _as_number(self._get(key, None))
        if not math.isfinite(number):
            self.refuse(key, "a number")
        return number

    def flag(self, key: str, default: bool) -> bool:
        word = str(self._get(key, default)).lower()
        if word not in ("true", "false"):
            self.refuse(key, "true or false")
        return word == "true"

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and not (isinstance(value, str) and value):
            self.refuse(key, "text (put it in quotes)")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        word = str(self._get(key, default)).strip().lower()
        if word not in choices:
            raise InputError(f"{key} is {brief(self.values[key])}, which is not supported. {suggest(word, choices)}")
        return choices[word]

    def section(self, key: str) -> "Fields":
        """The keys and values under a key. An absent section is empty."""
        values = self._get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "keys and their values")
        return Fields(values)

    def rotary_dims(self, key: str, default: float, head_dim: int) -> int:
        """The features of a head that rotate, from a key that gives their share."""
        share = self.positive(key, default)
        dims = int(head_dim * min(share, 1))
        if share > 1 or dims == 0 or dims % 2:
            self.refuse(key, f"a share, up to 1, that makes an even number of a head's {head_dim} features")
        return dims

    def token_ids(self, key: str) -> tuple[int, ...] | None:
        """The token ids of a key that holds one, a list or null; or None if the key is absent."""
        if key not in self.values:
            return None
        value = self.values[key]
        if value is None:
            return ()
        listed = value if isinstance(value, list) else [value]
        return tuple(Fields({key: item}).integer(key, least=0) for item in listed)

    def windows(self, key: str, kinds: Any, window: int, none: bool = False) -> tuple[int | None, ...]:
        """Each layer's window, from a list of kinds. `none` admits gpt-neo's layers without attention."""
        sizes = {"global": None, "local": window}
        if none:
            sizes["none"] = 0
        if not (isinstance(kinds, list) and kinds and all(isinstance(kind, str) and kind in sizes for kind in kinds)):
            self.refuse(key, f"a list of the layer kinds {' and '.join(sizes)}")
        return tuple(sizes[kind] for kind in kinds)

    def repeated_windows(
        self, key: str, window: int, default: Any = None, none: bool = False
    ) -> tuple[int | None, ...]:
        """Each layer's window, from pairs of a list of kinds and how often it repeats."""
        groups = self._get(key, default)
        windows: tuple[int | None, ...] = ()
        for group in groups if isinstance(groups, list) else [None]:
            match group:
                case [list(kinds), count] if 0 <= len(kinds) * _as_number(count) <= MOST_LAYERS - len(windows):
                    windows += self.windows(key, kinds, window, none) * int(_as_number(count))
                case _:
                    self.refuse(key, 'pairs of kinds and repeats, such as [[["global", "local"], 6]]')
        return windows

    def name_of(self, size: Literal["width", "heads"]) -> str:
        """The key under which this config states a size."""
        return next((key for key in _SIZE_KEYS[size] if key in self.values), f"the default {size}")

    def refuse_any(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "off: launch does not compute that variant")

    def refuse(self, key: str, *rule: Part) -> NoReturn:
        raise InputError(f"{key} is {brief(self.values.get(key))}, but it must be ", *rule, ".")

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        if value is None and default is None:
            raise InputError(f"the key {key} is missing. Add it.")
        return default if value is None else value


@dataclass(frozen=True)
class Config:
    """What a config file says: the model, and where its other files are."""

    path: Any  # a Path, or a remote file that acts as one
    spec: ModelSpec
    dialect: str  # the NAME of the module that read it
    fields: Fields = field(compare=False)
    end_tokens: tuple[int, ...] | None = None  # None if the config does not say
    checkpoint: str | None = None  # a path, relative to the config's folder, a URL or a hub id
    checkpoint_may_start_from_cwd: bool = False  # for a tool that has no hub ids, and opens paths from where it runs
    revision: str | None = None
    float16_revision: str | None = None  # a branch of `checkpoint` on the hub that has every weight rounded
    tokenizer: str | None = None
    vocab_file: str | None = None  # the training run's tokenizer, as a path from wherever that run started
    merges_file: str | None = None  # its merges, if they are in a file of their own
    merged_paths: tuple[Any, ...] = ()  # the other files that make up this config
    implies_gpt2_tokens: bool = False  # for when no tokenizer lies with the weights
    stored_bytes: int = 4  # of a weight, for planning without the checkpoint
    quantized_bits: int | None = None  # of the stored matrices, likewise
    exact_bytes: int = 4  # known to be enough for each weight of `checkpoint`
    half_type: str = "bfloat16"  # the 16-bit type, where either count of bytes is 2
    batch: int = 1  # what the original tool predicts at once
    assumed: tuple[str, ...] = ()  # the fields of `spec` that a weight file does not state, and that its tool fixes
    generation: Mapping[str, Any] = field(default_factory=dict, compare=False)  # as in generation_config.json


def _as_number(value: object) -> float:
    """A value as a number, or NaN. Text counts, since YAML reads 1e-5 as text and people quote numbers."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan
