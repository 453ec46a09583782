"""Our own YAML. docs/configs.md is its reference."""

from pathlib import Path
from typing import get_args

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.errors import InputError, brief, suggest
from launcher.spec import Activation, Family, ModelSpec

NAME = "launch"
FORMAT_VERSION = 1

_KEYS = (
    *("format", "family", "checkpoint", "revision", "tokenizer", "exact_dtype", "end_token"),
    *("layers", "heads", "width", "mlp_width", "vocab_size", "context", "attention", "window", "rotary_dims"),
    *("activation", "norm_epsilon", "scaled_attention", "tied_head"),
)


def recognises(fields: Fields) -> bool:
    return "family" in fields.values


def read(path: Path, fields: Fields) -> Config:
    if fields.integer("format", FORMAT_VERSION) > FORMAT_VERSION:
        fields.refuse("format", f"at most {FORMAT_VERSION} for this version of launch: upgrade it")
    for key in fields.values:
        if key not in _KEYS:
            raise InputError(f"unknown key {brief(key)}. {suggest(str(key), _KEYS)}")
    family: Family = fields.choice("family", {name: name for name in get_args(Family)})
    layers = fields.integer("layers", most=MOST_LAYERS)
    width = fields.integer("width")
    usual_kinds = ["global", "local"] if family == "gpt-neo" else ["global"]
    kinds = fields.values.get("attention") or usual_kinds
    if isinstance(kinds, str):
        kinds = [kinds]
    pattern = fields.windows("attention", kinds, fields.integer("window", 256))
    if "rotary_dims" in fields.values and family != "gpt-j":
        raise InputError(f"rotary_dims is for the family gpt-j, not {family}. Remove it, or correct the family.")
    spec = ModelSpec(
        family=family,
        layers=layers,
        heads=fields.integer("heads"),
        width=width,
        mlp_width=fields.integer("mlp_width", 4 * width),
        vocab_size=fields.integer("vocab_size"),
        context=fields.integer("context"),
        windows=tuple(pattern[layer % len(pattern)] for layer in range(layers)),
        rotary_dims=fields.integer("rotary_dims") if family == "gpt-j" else 0,
        activation=fields.choice("activation", {name: name for name in get_args(Activation)}, "gelu_tanh"),
        norm_epsilon=fields.positive("norm_epsilon", 1e-5),
        scaled_attention=fields.flag("scaled_attention", family != "gpt-neo"),
        tied_head=fields.flag("tied_head", family != "gpt-j"),
        **FEATURES[family],
    )
    return Config(
        path,
        spec,
        NAME,
        fields,
        end_tokens=fields.token_ids("end_token"),
        checkpoint=fields.text("checkpoint"),
        revision=fields.text("revision"),
        tokenizer=fields.text("tokenizer"),
        exact_bytes=fields.choice("exact_dtype", {"float32": 4, "bfloat16": 2, "float16": 2}, "float32"),
    )
