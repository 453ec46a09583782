"""The config.json that transformers writes. A missing key has the default that transformers gives it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from launcher.config.families import FEATURES
from launcher.config.fields import LARGEST_SIZE, MOST_LAYERS, Config, Fields
from launcher.errors import InputError, brief
from launcher.spec import Activation, Family, ModelSpec

NAME = "huggingface"
_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu_erf",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_UNSUPPORTED = ("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads")
TRANSFORMERS_QKV_CORES = 4  # a constant in the code of its CodeGen


class Key(NamedTuple):
    name: str
    default: int


@dataclass(frozen=True)
class ModelType:
    """How the config of one `model_type` spells a model."""

    family: Family
    architecture: str  # transformers' class
    layers: Key
    heads: Key
    width: Key
    context: Key
    read_own: Callable[[Fields, int], dict[str, Any]]  # from the head size: the ModelSpec fields that only it states
    write_own: Callable[[ModelSpec], dict[str, Any]]  # the keys for those fields
    mlp_width_key: str = "n_inner"
    activation_key: str = "activation_function"
    norm_epsilon_key: str = "layer_norm_epsilon"
    default_activation: str = "gelu_new"
    default_mlp_width: int | None = None  # None is 4 times the width
    default_vocab_size: int = 50257
    default_tied_head: bool = True


def _read_gpt2(fields: Fields, _head_dim: int) -> dict[str, Any]:
    return {"scaled_attention": fields.flag("scale_attn_weights", True)}


def _write_gpt2(spec: ModelSpec) -> dict[str, Any]:
    return {"scale_attn_weights": spec.scaled_attention}


def _read_gpt_neo(fields: Fields, _head_dim: int) -> dict[str, Any]:
    window = fields.integer("window_size", 256)
    if kinds := fields.values.get("attention_layers"):
        windows = fields.windows("attention_layers", kinds, window)
    else:
        windows = fields.repeated_windows("attention_types", window, [[["global", "local"], 12]])
    return {"windows": windows, "scaled_attention": False}


def _write_gpt_neo(spec: ModelSpec) -> dict[str, Any]:
    kinds = ["local" if window else "global" for window in spec.windows]
    window = next(filter(None, spec.windows), 256)
    return {"attention_types": [[kinds, 1]], "attention_layers": kinds, "window_size": window}


def _read_gpt_j(fields: Fields, head_dim: int) -> dict[str, Any]:
    default = head_dim if "rotary_dim" in fields.values else 64  # null rotates the whole head
    return {"rotary_dims": fields.integer("rotary_dim", default)}


def _write_gpt_j(spec: ModelSpec) -> dict[str, Any]:
    return {"rotary_dim": spec.rotary_dims}


def _read_gpt_neox(fields: Fields, head_dim: int) -> dict[str, Any]:
    for key in ("rope_parameters", "rope_scaling"):
        section = fields.section(key).values
        if section.get("rope_type", section.get("type", "default")) != "default":
            fields.refuse(key, "of the default type: launch does not scale rotary positions")
    # transformers 5 moved these two settings into rope_parameters, under other names.
    rope = Fields({**fields.values, **fields.section("rope_parameters").values})
    share_key = "partial_rotary_factor" if "partial_rotary_factor" in rope.values else "rotary_pct"
    base_key = "rope_theta" if "rope_theta" in rope.values else "rotary_emb_base"
    has_bias = fields.flag("attention_bias", True)
    return {
        "rotary_dims": rope.rotary_dims(share_key, 0.25, head_dim),
        "rotary_base": rope.positive(base_key, 10000),
        "parallel_block": fields.flag("use_parallel_residual", True),
        "qkv_bias": has_bias,
        "out_bias": has_bias,
    }


def rotary_share(dims: int, head_dim: int) -> float:
    """The rotary_pct that gives `dims` features, though its readers round their product down."""
    share = dims / head_dim
    return share if int(head_dim * share) == dims else math.nextafter(share, 1)


def _write_gpt_neox(spec: ModelSpec) -> dict[str, Any]:
    return {
        "rotary_pct": rotary_share(spec.rotary_dims, spec.head_dim),
        "rotary_emb_base": spec.rotary_base,
        "use_parallel_residual": spec.parallel_block,
        "attention_bias": spec.qkv_bias,
    }


def _read_codegen(fields: Fields, head_dim: int) -> dict[str, Any]:
    return _read_gpt_j(fields, head_dim) | {"qkv_cores": _codegen_cores(fields)}


def _codegen_cores(fields: Fields) -> int | None:
    """CodeGen's core count, or None if it ran with code of its own, as CodeGen2 does, which may have another."""
    if fields.values.get("mp_num") is not None:
        return fields.integer("mp_num")
    origin = str(fields.values.get("_name_or_path")).lower()
    if fields.values.get("auto_map") or "head_dim" in fields.values or re.search(r"codegen2(?!\d*[bm]\b)", origin):
        return None
    return TRANSFORMERS_QKV_CORES


MODEL_TYPES = {
    "gpt2": ModelType(
        family="gpt2",
        architecture="GPT2LMHeadModel",
        layers=Key("n_layer", 12),
        heads=Key("n_head", 12),
        width=Key("n_embd", 768),
        context=Key("n_positions", 1024),
        read_own=_read_gpt2,
        write_own=_write_gpt2,
    ),
    "gpt_neo": ModelType(
        family="gpt-neo",
        architecture="GPTNeoForCausalLM",
        layers=Key("num_layers", 24),
        heads=Key("num_heads", 16),
        width=Key("hidden_size", 2048),
        context=Key("max_position_embeddings", 2048),
        read_own=_read_gpt_neo,
        write_own=_write_gpt_neo,
        mlp_width_key="intermediate_size",
    ),
    "gptj": ModelType(
        family="gpt-j",
        architecture="GPTJForCausalLM",
        layers=Key("n_layer", 28),
        heads=Key("n_head", 16),
        width=Key("n_embd", 4096),
        context=Key("n_positions", 2048),
        read_own=_read_gpt_j,
        write_own=_write_gpt_j,
        default_vocab_size=50400,
        default_tied_head=False,
    ),
    "gpt_neox": ModelType(
        family="gpt-neox",
        architecture="GPTNeoXForCausalLM",
        layers=Key("num_hidden_layers", 44),
        heads=Key("num_attention_heads", 64),
        width=Key("hidden_size", 6144),
        context=Key("max_position_embeddings", 2048),
        read_own=_read_gpt_neox,
        write_own=_write_gpt_neox,
        mlp_width_key="intermediate_size",
        activation_key="hidden_act",
        norm_epsilon_key="layer_norm_eps",
        default_activation="gelu",
        default_mlp_width=24576,
        default_vocab_size=50432,
        default_tied_head=False,
    ),
    "codegen": ModelType(
        family="codegen",
        architecture="CodeGenForCausalLM",
        layers=Key("n_layer", 28),
        heads=Key("n_head", 16),
        width=Key("n_embd", 4096),
        context=Key("n_positions", 2048),
        read_own=_read_codegen,
        write_own=_write_gpt_j,
        default_vocab_size=50400,
        default_tied_head=False,
    ),
}


def recognises(fields: Fields) -> bool:
    return "model_type" in fields.values or "n_positions" in fields.values  # transformers 2 wrote no model_type


def read(path: Path, fields: Fields) -> Config:
    model_type = fields.choice("model_type", MODEL_TYPES, "gpt2")
    fields.refuse_any(_UNSUPPORTED)
    spec = _read_spec(fields, model_type)
    dtype = fields.values.get("dtype") or fields.values.get("torch_dtype")
    bits = _quantized_bits(fields)
    stored_bytes = 2 if dtype in ("bfloat16", "float16") and bits is None else 4
    return Config(
        path,
        spec,
        NAME,
        fields,
        fields.token_ids("eos_token_id"),
        stored_bytes=stored_bytes,
        quantized_bits=bits,
        half_type="float16" if dtype == "float16" else "bfloat16",
    )


def _quantized_bits(fields: Fields) -> int | None:
    """The width of bitsandbytes' integers, or None if the model is not quantised. Other methods are refused."""
    settings = fields.section("quantization_config").values
    method = settings.get("quant_method", "bitsandbytes")  # older versions knew no other
    if method != "bitsandbytes":
        raise InputError(
            f"quantization_config has the quant_method {brief(method)}, but launch reads only bitsandbytes. Use the "
            "model as it was before it was quantised."
        )
    if settings.get("load_in_4bit"):
        return 4
    return 8 if settings.get("load_in_8bit") else None


def _read_spec(fields: Fields, model_type: ModelType) -> ModelSpec:
    layers = _size(fields, model_type.layers, "num_hidden_layers", most=MOST_LAYERS)
    heads = _size(fields, model_type.heads, "num_attention_heads")
    width = _size(fields, model_type.width, "hidden_size")
    context = _size(fields, model_type.context, "max_position_embeddings")
    features: dict[str, Any] = {"windows": (None,) * layers, "rotary_dims": 0, "scaled_attention": True}
    features |= FEATURES[model_type.family]
    features |= model_type.read_own(fields, width // heads)
    return ModelSpec(
        family=model_type.family,
        layers=layers,
        heads=heads,
        width=width,
        mlp_width=fields.integer(model_type.mlp_width_key, model_type.default_mlp_width or 4 * width),
        vocab_size=fields.integer("vocab_size", model_type.default_vocab_size),
        context=context,
        activation=fields.choice(model_type.activation_key, _ACTIVATIONS, model_type.default_activation),
        norm_epsilon=fields.positive(model_type.norm_epsilon_key, 1e-5),
        tied_head=fields.flag("tie_word_embeddings", model_type.default_tied_head),
        **features,
    )


def _size(fields: Fields, key: Key, alias: str, most: int = LARGEST_SIZE) -> int:
    """One of the model's sizes. The alias, which transformers takes for every model type, wins."""
    name = alias if alias in fields.values else key.name
    return fields.integer(name, key.default, most=most)


def keras_used_erf(config: Config) -> bool:
    """Whether this model ran with the exact GELU in TensorFlow, as GPT-2's gelu_new did in transformers 4.2 to 4.10."""
    if config.spec.family != "gpt2" or config.spec.activation != "gelu_tanh":
        return False
    version = re.match(r"4\.(\d+)\.", str(config.fields.values.get("transformers_version")))
    return version is not None and 2 <= int(version[1]) <= 10


def huggingface_values(spec: ModelSpec, end_tokens: tuple[int, ...], dtype: str) -> dict[str, Any]:
    """The config.json that describes a model."""
    name = next(name for name, each in MODEL_TYPES.items() if each.family == spec.family)
    model_type = MODEL_TYPES[name]
    activation = next(word for word, kind in _ACTIVATIONS.items() if kind == spec.activation)
    return {
        "model_type": name,
        "architectures": [model_type.architecture],
        model_type.layers.name: spec.layers,
        model_type.heads.name: spec.heads,
        model_type.width.name: spec.width,
        model_type.context.name: spec.context,
        model_type.mlp_width_key: spec.mlp_width,
        **model_type.write_own(spec),
        "vocab_size": spec.vocab_size,
        model_type.activation_key: activation,
        model_type.norm_epsilon_key: spec.norm_epsilon,
        "tie_word_embeddings": spec.tied_head,
        "bos_token_id": next(iter(end_tokens), None),
        "eos_token_id": token_ids_value(end_tokens),
        "dtype": dtype,
    }


def token_ids_value(tokens: tuple[int, ...]) -> list[int] | int | None:
    """Token ids as transformers writes them: a list of several, one alone, or null."""
    return list(tokens) if len(tokens) > 1 else next(iter(tokens), None)
