"""Our own YAML. docs/configs.md is its reference."""

from pathlib import Path
from typing import Any, get_args

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.errors import InputError, brief, suggest
from launcher.spec import Activation, Family, ModelSpec

NAME = "launch"
FORMAT_VERSION = 1

_ROTARY_FAMILIES = ("gpt-j", "gpt-neox", "codegen")
_FAMILIES_OF_KEY = {
    "rotary_dims": _ROTARY_FAMILIES,
    "rotary_base": ("gpt-neox",),
    "parallel_block": ("gpt-neox",),
    "shared_norm": ("gpt-neox",),
    "attention_bias": ("gpt-neox",),
    "qkv_cores": ("codegen",),
}
_KEYS = (
    *("format", "family", "checkpoint", "revision", "float16_revision", "tokenizer", "exact_dtype", "end_token"),
    *("layers", "heads", "width", "mlp_width", "vocab_size", "context", "attention", "window"),
    *("activation", "norm_epsilon", "scaled_attention", "tied_head"),
    *_FAMILIES_OF_KEY,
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
    for key, families in _FAMILIES_OF_KEY.items():
        if key in fields.values and family not in families:
            raise InputError(
                f"{key} is for the family {' or '.join(families)}, not {family}. Remove it, or correct the family."
            )
    usual_activation = "gelu_erf" if family == "gpt-neox" else "gelu_tanh"
    spec = ModelSpec(
        family=family,
        layers=layers,
        heads=fields.integer("heads"),
        width=width,
        mlp_width=fields.integer("mlp_width", 4 * width),
        vocab_size=fields.integer("vocab_size"),
        context=fields.integer("context"),
        windows=tuple(pattern[layer % len(pattern)] for layer in range(layers)),
        activation=fields.choice("activation", {name: name for name in get_args(Activation)}, usual_activation),
        norm_epsilon=fields.positive("norm_epsilon", 1e-5),
        scaled_attention=fields.flag("scaled_attention", family != "gpt-neo"),
        tied_head=fields.flag("tied_head", family not in _ROTARY_FAMILIES),
        **FEATURES[family],
        **_own_features(family, fields),
    )
    return Config(
        path,
        spec,
        NAME,
        fields,
        end_tokens=fields.token_ids("end_token"),
        checkpoint=fields.text("checkpoint"),
        revision=fields.text("revision"),
        float16_revision=fields.text("float16_revision"),
        tokenizer=fields.text("tokenizer"),
        exact_bytes=fields.choice("exact_dtype", {"float32": 4, "bfloat16": 2, "float16": 2}, "float32"),
        half_type="float16" if fields.values.get("exact_dtype") == "float16" else "bfloat16",
    )


def _own_features(family: Family, fields: Fields) -> dict[str, Any]:
    """The fields of ModelSpec that only some families have keys for."""
    if family == "gpt-neox":
        return _gpt_neox_features(fields)
    features = {"rotary_dims": fields.integer("rotary_dims") if family in _ROTARY_FAMILIES else 0}
    if fields.values.get("qkv_cores") is not None:
        features["qkv_cores"] = fields.integer("qkv_cores")
    return features


def _gpt_neox_features(fields: Fields) -> dict[str, Any]:
    is_parallel = fields.flag("parallel_block", True)
    shares_norm = fields.flag("shared_norm", False)
    if shares_norm and not is_parallel:
        fields.refuse("shared_norm", "false, unless parallel_block is true")
    has_bias = fields.flag("attention_bias", True)
    return {
        "rotary_dims": fields.integer("rotary_dims", least=0),
        "rotary_base": fields.positive("rotary_base", 10000),
        "parallel_block": is_parallel,
        "shared_norm": shares_norm,
        "qkv_bias": has_bias,
        "out_bias": has_bias,
    }
