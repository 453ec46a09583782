"""The config.json that transformers writes. A missing key has the default that transformers gives it."""

from pathlib import Path
from typing import Any

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.spec import Activation, Family, ModelSpec

_FAMILIES: dict[str, Family] = {"gpt2": "gpt2", "gpt_neo": "gpt-neo", "gptj": "gpt-j"}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu_erf",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# For each family, the key and default of its layers, heads, width and context.
_SIZES: dict[Family, dict[str, int]] = {
    "gpt2": {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024},
    "gpt-j": {"n_layer": 28, "n_head": 16, "n_embd": 4096, "n_positions": 2048},
    "gpt-neo": {"num_layers": 24, "num_heads": 16, "hidden_size": 2048, "max_position_embeddings": 2048},
}
_CLASSES: dict[Family, str] = {"gpt2": "GPT2LMHeadModel", "gpt-neo": "GPTNeoForCausalLM", "gpt-j": "GPTJForCausalLM"}
_COMMON_NAMES = ("num_hidden_layers", "num_attention_heads", "hidden_size", "max_position_embeddings")
_UNSUPPORTED = ("scale_attn_by_inverse_layer_idx", "add_cross_attention", "pruned_heads", "quantization_config")


def is_huggingface(fields: Fields) -> bool:
    return "model_type" in fields.values or "n_positions" in fields.values  # transformers 2 wrote no model_type


def read_huggingface(path: Path, fields: Fields) -> Config:
    family = fields.choice("model_type", _FAMILIES, "gpt2")
    fields.refuse_any(_UNSUPPORTED)
    layers, heads, width, context = (
        fields.integer(common if common in fields.values else key, default, most=most)
        for (key, default), common, most in zip(
            _SIZES[family].items(), _COMMON_NAMES, (MOST_LAYERS, *[2**24] * 3), strict=True
        )
    )
    is_neo = family == "gpt-neo"
    spec = ModelSpec(
        family=family,
        layers=layers,
        heads=heads,
        width=width,
        mlp_width=fields.integer("intermediate_size" if is_neo else "n_inner", 4 * width),
        vocab_size=fields.integer("vocab_size", 50400 if family == "gpt-j" else 50257),
        context=context,
        windows=_neo_windows(fields) if is_neo else (None,) * layers,
        rotary_dims=_rotary_dims(fields, width // heads) if family == "gpt-j" else 0,
        activation=fields.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        norm_epsilon=fields.positive("layer_norm_epsilon", 1e-5),
        scaled_attention=fields.flag("scale_attn_weights", True) if family == "gpt2" else not is_neo,
        tied_head=fields.flag("tie_word_embeddings", family != "gpt-j"),
        **FEATURES[family],
    )
    is_narrow = (fields.values.get("dtype") or fields.values.get("torch_dtype")) in ("bfloat16", "float16")
    return Config(
        path, spec, "huggingface", fields, fields.token_ids("eos_token_id"), stored_bytes=2 if is_narrow else 4
    )


def huggingface_values(spec: ModelSpec, end_tokens: tuple[int, ...], dtype: str) -> dict[str, Any]:
    kinds = ["local" if window else "global" for window in spec.windows]
    own: dict[Family, dict[str, Any]] = {
        "gpt2": {"n_inner": spec.mlp_width, "scale_attn_weights": spec.scaled_attention},
        "gpt-j": {"n_inner": spec.mlp_width, "rotary_dim": spec.rotary_dims},
        "gpt-neo": {
            "intermediate_size": spec.mlp_width,
            "attention_types": [[kinds, 1]],
            "attention_layers": kinds,
            "window_size": next(filter(None, spec.windows), 256),
        },
    }
    return {
        "model_type": next(name for name, family in _FAMILIES.items() if family == spec.family),
        "architectures": [_CLASSES[spec.family]],
        **dict(zip(_SIZES[spec.family], (spec.layers, spec.heads, spec.width, spec.context), strict=True)),
        **own[spec.family],
        "vocab_size": spec.vocab_size,
        "activation_function": next(name for name, kind in _ACTIVATIONS.items() if kind == spec.activation),
        "layer_norm_epsilon": spec.norm_epsilon,
        "tie_word_embeddings": spec.tied_head,
        "bos_token_id": next(iter(end_tokens), None),
        "eos_token_id": token_ids_value(end_tokens),
        "dtype": dtype,
    }


def token_ids_value(tokens: tuple[int, ...]) -> list[int] | int | None:
    return list(tokens) if len(tokens) > 1 else next(iter(tokens), None)


def _rotary_dims(fields: Fields, head_dim: int) -> int:
    return fields.integer("rotary_dim", head_dim if "rotary_dim" in fields.values else 64)  # null turns them all


def _neo_windows(fields: Fields) -> tuple[int | None, ...]:
    window = fields.integer("window_size", 256)
    if fields.values.get("attention_layers"):
        return fields.windows("attention_layers", fields.values["attention_layers"], window)
    return fields.repeated_windows("attention_types", window, [[["global", "local"], 12]])
