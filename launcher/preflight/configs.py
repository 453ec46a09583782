"""Shapes reveal neither the head count nor the windows, so a wrong config would run and predict nonsense."""

import re
from dataclasses import asdict, replace

from launcher.checkpoints.source import Source
from launcher.errors import InputError, brief
from launcher.spec import ModelSpec

_SHOWN_BY_TENSORS = ("vocab_size", "context", "tied_head", "embedding_bias")
# By width, layers and step. gpt-neo's repository has configs of these sizes with 32 heads and no local layers.
_RELEASED = {(2048, 24, 362000): ("gpt-neo-1.3b", 16), (2560, 32, 400000): ("gpt-neo-2.7b", 20)}


def agreed_spec(source: Source) -> ModelSpec:
    config, saved = source.config, source.saved_config
    spec = config.spec
    ours, theirs = asdict(spec), asdict((saved or config).spec)
    if saved and (keys := [key for key in ours if ours[key] != theirs[key] and key not in _SHOWN_BY_TENSORS]):
        differences = "; ".join(f"{key} {brief(ours[key], 40)} against {brief(theirs[key], 40)}" for key in keys)
        raise InputError(
            f"{config.path} disagrees with {saved.path}, which lies with the weights: {differences}. "
            "Give the checkpoint itself as --config, or correct the config that is wrong."
        )
    released = _RELEASED.get((spec.width, spec.layers, source.checkpoint.step or 0))
    if released and config.dialect == "gpt-neo" and spec.heads == 32:
        raise InputError(
            f"{config.path} says 32 heads, as the gpt-neo repository's configs do, but {source.checkpoint} has the "
            f"size and step of the released model, which has {released[1]} heads and local layers. Use --config "
            f"{released[0]}. If you trained it with 32, describe it in our YAML."
        )
    return replace(spec, activation="gelu_erf") if _ran_with_erf(source) else spec


def _ran_with_erf(source: Source) -> bool:
    """TensorFlow's GPT-2 in transformers 4.2 to 4.10 used the exact GELU, though its config said gelu_new."""
    config = source.saved_config or source.config
    version = re.match(r"4\.(\d+)\.", str(config.fields.values.get("transformers_version")))
    is_keras = source.checkpoint.name.endswith((".h5", ".h5.index.json"))
    says_tanh = (config.spec.family, config.spec.activation) == ("gpt2", "gelu_tanh")
    return bool(version and 2 <= int(version[1]) <= 10 and is_keras and says_tanh)
