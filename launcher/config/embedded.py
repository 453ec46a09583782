"""The configs that weight files carry. Their sizes are checked as those of transformers' config.json are."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.config import huggingface
from launcher.config.fields import Config, Fields
from launcher.errors import InputError

_UNSTATED = {
    "activation": {"activation_function", "hidden_act"},
    "norm_epsilon": {"layer_norm_epsilon", "layer_norm_eps"},
}


def embedded_config(path: Any, dialect: str, values: Mapping[str, Any], **assumed: Any) -> Config:
    """The config of a weight file, from transformers' keys. `assumed` has those that its tool fixes in code."""
    try:
        config = huggingface.read(path, Fields({**assumed, **values}))
    except InputError as error:
        raise InputError(f"the config inside {path}: ", *error.parts) from None
    unstated = tuple(name for name, keys in _UNSTATED.items() if keys.isdisjoint(values))
    return replace(config, dialect=dialect, assumed=unstated)
