"""The config.json of finetuneanon's fork of transformers, which KoboldAI used: GPT-J as a GPT-Neo with two flags."""

from dataclasses import replace
from pathlib import Path

from launcher.config import huggingface
from launcher.config.families import FEATURES
from launcher.config.fields import Config, Fields

NAME = huggingface.NAME  # all its other keys mean what they do there


def recognises(fields: Fields) -> bool:
    return fields.values.get("model_type") == "gpt_neo" and ("jax" in fields.values or "rotary" in fields.values)


def read(path: Path, fields: Fields) -> Config:
    fields.refuse_any(["rotary_half"])
    match fields.values.get("attention_types"):
        case [list(), int()] as group:  # the fork's README leaves out the outer list
            fields = Fields({**fields.values, "attention_types": [group]})
    config = huggingface.read(path, fields)
    spec = config.spec
    if fields.flag("jax", False):
        spec = replace(spec, family="gpt-j", scaled_attention=True, tied_head=False, **FEATURES["gpt-j"])
    if fields.flag("rotary", False):
        spec = replace(spec, rotary_dims=fields.integer("rotary_dim", spec.head_dim))
    return replace(config, spec=spec)
