"""The YAML of EleutherAI's gpt-neox. Its parallel sizes are not trusted: the checkpoint's files show them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.errors import InputError
from launcher.spec import Activation, ModelSpec

NAME = "gpt-neox"
_SIZES = ("num_layers", "hidden_size", "num_attention_heads")
# Any of a run's files is likely to have one of these.
_OWN_KEYS = ("pipe_parallel_size", "model_parallel_size", "pos_emb", "train_iters", "data_path", "vocab_file", "load")
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu_erf", "relu": "relu", "silu": "silu", "swish": "silu"}
_OFF = ("use_qk_layernorm", "use_mup", "te_mha", "te_fp8_mha", "te_layernorm_mlp")
_ON = ("use_bias_in_norms", "use_bias_in_mlp")
_UNSET = ("sliding_window_width", "opt_pos_emb_offset")
_FULL_ATTENTION = {"global": None, "flash": None}
_GPT2_TOKENIZERS = ("GPT2BPETokenizer", "HFGPT2Tokenizer")
_GPT2_TOKENS = 50257
_NEOX_TOKENS = 50277


def with_underscores(values: Mapping[Any, Any]) -> dict[str, Any]:
    """A file's keys in one spelling: gpt-neox takes hyphens and underscores alike."""
    return {str(key).replace("-", "_"): value for key, value in values.items()}


def recognises(fields: Fields) -> bool:
    keys = with_underscores(fields.values).keys()
    if "family" in keys or "model_type" in keys:
        return False
    return keys >= set(_SIZES) or not keys.isdisjoint(_OWN_KEYS)


def read(path: Path, fields: Fields) -> Config:
    fields = Fields(with_underscores(fields.values))
    for key in _SIZES:
        if fields.values.get(key) is None:
            raise InputError(f"the key {key} is missing. If the run had several files, give all: model.yml,setup.yml.")
    kind = fields.text("tokenizer_type") or _GPT2_TOKENIZERS[0]
    vocab_file = fields.text("vocab_file")
    has_gpt2_file = vocab_file is None or Path(vocab_file).name == "gpt2-vocab.json"  # as its prepare_data.py names it
    return Config(
        path,
        _read_spec(fields, _GPT2_TOKENS if kind in _GPT2_TOKENIZERS else _NEOX_TOKENS),
        NAME,
        fields,
        vocab_file=vocab_file if kind in (*_GPT2_TOKENIZERS, "HFTokenizer") else None,
        merges_file=fields.text("merge_file") if kind == "GPT2BPETokenizer" else None,
        implies_gpt2_tokens=kind in _GPT2_TOKENIZERS and has_gpt2_file and _states_tokenizer(fields),
        stored_bytes=2 if _is_16_bit(fields) else 4,
    )


def _states_tokenizer(fields: Fields) -> bool:
    """Whether the keys say anything of the tokenizer. If not, another of the run's files did."""
    return any(fields.values.get(key) for key in ("tokenizer_type", "vocab_file"))


def _read_spec(fields: Fields, likely_tokens: int) -> ModelSpec:
    layers = fields.integer("num_layers", most=MOST_LAYERS)
    heads = fields.integer("num_attention_heads")
    width = fields.integer("hidden_size")
    _refuse_variants(fields, layers, heads)
    is_rotary = fields.choice("pos_emb", {"learned": False, "rotary": True}, "learned")
    is_parallel = fields.flag("gpt_j_residual", False)
    has_bias = fields.flag("use_bias_in_attn_linear", True)
    return ModelSpec(
        family="gpt-neox",
        layers=layers,
        heads=heads,
        width=width,
        mlp_width=_mlp_width(fields, width),
        vocab_size=_padded_vocab_size(fields, likely_tokens),
        context=fields.integer("max_position_embeddings"),
        windows=(None,) * layers,
        rotary_dims=fields.rotary_dims("rotary_pct", 1, width // heads) if is_rotary else 0,
        rotary_base=fields.positive("rotary_emb_base", 10000),
        activation=_activation(fields),
        norm_epsilon=fields.positive("layernorm_epsilon", 1e-5),
        scaled_attention=True,
        tied_head=not fields.flag("no_weight_tying", False),
        parallel_block=is_parallel,
        shared_norm=is_parallel and fields.flag("gpt_j_tied", False),
        qkv_bias=has_bias,
        out_bias=has_bias,
        **FEATURES["gpt-neox"],
    )


def _refuse_variants(fields: Fields, layers: int, heads: int) -> None:
    reason = "launch does not compute that variant"
    fields.choice("norm", {"layernorm": None}, "layernorm")
    fields.refuse_any(key for key in _OFF if fields.flag(key, False))
    fields.refuse_any(_UNSET)
    for key in _ON:
        if not fields.flag(key, True):
            fields.refuse(key, f"true: {reason}")
    usual = {
        "num_kv_heads": heads,
        "num_unique_layers": layers,
        "num_experts": 1,
        "moe_num_experts": 1,
        "mup_rp_embedding_mult": 1,  # it scales learnt positions even without use_mup
    }
    for key, value in usual.items():
        if fields.values.get(key) and fields.number(key) != value:
            fields.refuse(key, f"{value}: {reason}")
    if fields.section("soft_prompt_tuning").flag("enabled", False):
        fields.refuse("soft_prompt_tuning", f"off: {reason}")
    for kind in _attention_kinds(fields):
        Fields({"attention_config": kind}).choice("attention_config", _FULL_ATTENTION)


def _attention_kinds(fields: Fields) -> list[Any]:
    """The kinds of layer that the config names: alone, or in pairs of a list of kinds and its repeats."""
    entries = fields.values.get("attention_config") or []
    kinds = []
    for entry in entries if isinstance(entries, list) else [None]:
        match entry:
            case str():
                kinds.append(entry)
            case [list(pattern), _]:
                kinds += pattern
            case _:
                fields.refuse("attention_config", 'pairs of kinds and repeats, such as [[["flash"], 6]]')
    return kinds


def _activation(fields: Fields) -> Activation:
    activation = fields.choice("activation", _ACTIVATIONS, "gelu")
    is_fused = activation == "gelu_erf" and fields.flag("bias_gelu_fusion", False)
    return "gelu_tanh" if is_fused else activation  # the fused kernel computes the tanh form


def _mlp_width(fields: Fields, width: int) -> int:
    expanded = int(width * fields.positive("expansion_factor", 4))
    return _rounded_up(fields.integer("intermediate_size", expanded), fields.integer("mlp_multiple_of", 1))


def _padded_vocab_size(fields: Fields, likely_tokens: int) -> int:
    """The embedding's likely rows, for a plan without weights. gpt-neox counts its tokenizer's, and pads them."""
    multiple = fields.integer("make_vocab_size_divisible_by", 128) * fields.integer("model_parallel_size", 1)
    return fields.integer("padded_vocab_size", _rounded_up(likely_tokens, multiple))


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _is_16_bit(fields: Fields) -> bool:
    if precision := fields.values.get("precision"):
        return str(precision) != "fp32"
    return any(fields.section(key).flag("enabled", False) for key in ("fp16", "bf16"))
