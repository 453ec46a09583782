"""What the safetensors and Orbax targets share: transformers' names and config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.checkpoints.layouts.table import TRANSFORMERS_NAMES
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor
from launcher.checkpoints.writers.export import Export
from launcher.config.huggingface import TRANSFORMERS_QKV_CORES, huggingface_values
from launcher.spec import ModelSpec

_ROTARY_TITLES = {"gpt-j": "GPT-J", "gpt-neox": "GPT-NeoX", "codegen": "CodeGen"}


def check(export: Export) -> None:
    spec = export.spec
    lacks = {
        "local attention outside GPT-Neo": any(spec.windows) and spec.family != "gpt-neo",
        "scaled attention in GPT-Neo": spec.family == "gpt-neo" and spec.scaled_attention,
        f"a CodeGen of {spec.heads} heads": spec.family == "codegen" and spec.heads % TRANSFORMERS_QKV_CORES,
    }
    if title := _ROTARY_TITLES.get(spec.family):
        lacks[f"unscaled attention in {title}"] = not spec.scaled_attention
        lacks[f"learnt positions in {title}"] = not spec.rotary_dims
    export.require("transformers", FLOAT_TYPES, lacks)


def huggingface_tensors(tensors: Mapping[str, Tensor], spec: ModelSpec, *, flax: bool) -> dict[str, Tensor]:
    """The canonical tensors as transformers stores them, for PyTorch or for Flax."""
    if spec.family == "codegen":
        spec = replace(spec, qkv_cores=TRANSFORMERS_QKV_CORES)
    return TRANSFORMERS_NAMES[spec.family].from_canonical(tensors, spec, flax=flax)


def stored_form(export: Export, *, flax: bool) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors by their stored names, and the config."""
    folded = export.with_embedding_bias_folded()
    if folded.spec.family == "gpt-neox":
        folded = folded.with_two_norms()
    tensors = huggingface_tensors(folded.tensors, folded.spec, flax=flax)
    # transformers rounds every tensor to the config's type as it loads.
    types = {export.type_of(tensor).name for tensor in tensors.values()}
    dtype = types.pop() if len(types) == 1 else "float32"
    config = huggingface_values(folded.spec, export.end_tokens, dtype)
    return tensors, config | _other_token_ids(export)


def _other_token_ids(export: Export) -> dict[str, int]:
    stated = export.config.fields.values if export.config.dialect == "huggingface" else {}
    ids = {key: stated.get(key) for key in ("bos_token_id", "pad_token_id", "sep_token_id")}
    return {key: index for key, index in ids.items() if type(index) is int and 0 <= index < export.spec.vocab_size}
