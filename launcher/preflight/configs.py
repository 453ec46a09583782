"""Checks a config against the one beside the weights.

Shapes reveal neither the head count nor the windows, so a wrong config would run and predict nonsense.
"""

import logging
from dataclasses import asdict, replace

from launcher.checkpoints.containers import SHARD_INDEX
from launcher.checkpoints.formats import keras
from launcher.checkpoints.source import Source
from launcher.config import gpt_neo, huggingface
from launcher.config.fields import Config
from launcher.config.huggingface import keras_used_erf
from launcher.errors import InputError, Option, brief
from launcher.spec import ModelSpec

log = logging.getLogger(__name__)

_SHOWN_BY_TENSORS = ("vocab_size", "context", "tied_head", "embedding_bias")
# By width, layers and step. gpt-neo's repository has configs of these sizes with 32 heads and no local layers.
_RELEASED = {(2048, 24, 362000): ("gpt-neo-1.3b", 16), (2560, 32, 400000): ("gpt-neo-2.7b", 20)}


def agreed_spec(source: Source) -> ModelSpec:
    """The model that the configs describe, once nothing beside the weights contradicts it."""
    if source.saved_config:
        _require_agreement(source.config, source.saved_config)
    _require_recorded_heads(source)
    _refuse_repository_config(source)
    if source.config.spec.family == "codegen":
        return replace(source.config.spec, qkv_cores=_stated_cores(source))
    is_keras = source.checkpoint.name.removesuffix(SHARD_INDEX).endswith(keras.FORMAT.suffixes)
    if is_keras and keras_used_erf(source.saved_config or source.config):
        return replace(source.config.spec, activation="gelu_erf")
    return source.config.spec


def _require_agreement(config: Config, saved: Config) -> None:
    ours = asdict(config.spec)
    theirs = asdict(saved.spec)
    keys = [key for key in ours if ours[key] != theirs[key] and key not in _SHOWN_BY_TENSORS]
    if None in (config.spec.qkv_cores, saved.spec.qkv_cores):  # one config may supply what the other lacks
        keys = [key for key in keys if key != "qkv_cores"]
    for key in saved.assumed:
        if key in keys:
            keys.remove(key)
            log.warning(
                "using the %s of %s, %s, where %s usually has %s",
                key,
                config.path,
                ours[key],
                saved.dialect,
                theirs[key],
            )
    if keys:
        differences = "; ".join(f"{key} {brief(ours[key], 40)} against {brief(theirs[key], 40)}" for key in keys)
        raise InputError(
            f"{config.path} disagrees with {saved.path}, which lies with the weights: {differences}. "
            "Give the checkpoint itself as ",
            Option("config"),
            ", or correct the config that is wrong.",
        )


def _require_recorded_heads(source: Source) -> None:
    config = source.config
    recorded = source.checkpoint.recorded_heads
    if recorded not in (None, config.spec.heads):
        raise InputError(
            f"{config.path} says {config.spec.heads} heads, but {source.checkpoint} records that it was trained with "
            f"{recorded}. Use the config that these weights were made with."
        )


def _stated_cores(source: Source) -> int:
    """The core count that orders CodeGen's fused matrix. With a wrong one, every shape would still fit."""
    for config in source.configs:
        if config.spec.qkv_cores:
            return config.spec.qkv_cores
    config = source.config
    line = '"mp_num": N' if config.dialect == huggingface.NAME else "qkv_cores: N"
    raise InputError(
        f"{config.path} does not say for how many cores this CodeGen's qkv_proj is ordered, and the weights cannot "
        f"tell. Add {line} to it, where N is mp_num in the model's modeling_codegen.py: 4 for the first CodeGen "
        "models, and reportedly 8 for CodeGen2-1B."
    )


def _refuse_repository_config(source: Source) -> None:
    config = source.config
    released = _RELEASED.get((config.spec.width, config.spec.layers, source.checkpoint.step or 0))
    if released and config.dialect == gpt_neo.NAME and config.spec.heads == 32:
        name, heads = released
        raise InputError(
            f"{config.path} says 32 heads, as the gpt-neo repository's configs do, but {source.checkpoint} has the "
            f"size and step of the released model, which has {heads} heads and local layers. Use ",
            Option("config", name),
            ". If you trained it with 32, describe it in our YAML.",
        )
