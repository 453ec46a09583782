"""Stored tensor names and orientations, to the canonical ones of `ModelSpec.tensors`, and back."""

import re
from collections.abc import Iterator, Mapping
from itertools import product

from launcher.checkpoints.layouts.mesh_tensorflow import is_gpt_neo, rename_gpt_neo
from launcher.checkpoints.tensor import Tensor, joined
from launcher.errors import InputError, brief
from launcher.spec import Family, ModelSpec

_FUSED = "query key value"
_TOP = {"wte": "embedding", "wpe": "positions", "ln_f": "final_norm", "lm_head": "head"}
_NORMS = {"ln_1": "attention_norm", "ln_2": "mlp_norm"}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "attention_out"}
_MLP = {"mlp.c_fc": "mlp_in", "mlp.c_proj": "mlp_out"}
_LAYER: dict[Family, dict[str, str]] = {
    "gpt2": {**_NORMS, **_MLP, "attn.c_attn": _FUSED, "attn.c_proj": "attention_out"},
    "gpt-neo": {**_NORMS, **_MLP, **{f"attn.attention.{old}": new for old, new in _PROJECTIONS.items()}},
    "gpt-j": {
        **_NORMS,
        **{f"attn.{old}": new for old, new in _PROJECTIONS.items()},
        "mlp.fc_in": "mlp_in",
        "mlp.fc_out": "mlp_out",
    },
}
# Masks and tables that are not weights, heads for other tasks, and TensorFlow's optimiser state.
_IGNORED = re.compile(
    r"h\.\d+\.attn(\.attention)?\.(bias|masked_bias|embed_positions)|(multiple_choice_head|v_head)\..*"
    r"|global_step|beta[12]_power|.*\.Adam(_1)?"
)
_NAME = re.compile(r"(?:h\.?(\d+)\.)?(.+)\.(\w+)")
# PyTorch's, Flax's, Keras's and OpenAI's names for a module's two tensors.
_LEAVES = {
    **dict.fromkeys(("weight", "kernel", "scale", "embedding", "embeddings", "gamma", "w", "g"), "weight"),
    **dict.fromkeys(("bias", "beta", "b"), "bias"),
}
_TABLES = ("embedding", "positions")


def canonical_tensors(stored: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, tuple[str, Tensor]]:
    """Each tensor with its stored name. One that this family has no place for keeps that name as its key."""
    if "embedding.bias" in stored:  # mesh-transformer-jax stores no names, so its reader gives ours
        return {name: (name, tensor) for name, tensor in stored.items()}
    tensors: dict[str, tuple[str, Tensor]] = {}
    renamed = rename_gpt_neo(stored, spec) if is_gpt_neo(stored) else _rename(stored, spec.family)
    for name, stored_name, tensor in renamed:
        if name in tensors:
            raise InputError(f"{tensor.file} has one tensor twice: {tensors[name][0]} and {brief(stored_name)}.")
        tensors[name] = stored_name, tensor
    return tensors


def huggingface_tensors(tensors: Mapping[str, Tensor], spec: ModelSpec, *, flax: bool) -> dict[str, Tensor]:
    """The canonical tensors as transformers stores them, for PyTorch or for Flax."""
    modules = [(f"{'' if role == 'head' else 'transformer.'}{name}", "", role) for name, role in _TOP.items()]
    for layer in range(spec.layers):
        modules += [
            (f"transformer.h.{layer}.{name}", f"layers.{layer}.", role) for name, role in _LAYER[spec.family].items()
        ]
    stored = {}
    for (module, prefix, role), leaf in product(modules, ("weight", "bias")):
        if f"{prefix}{role.split()[0]}.{leaf}" not in tensors:
            continue
        parts = [tensors[f"{prefix}{part}.{leaf}"] for part in role.split()]
        tensor, own_leaf = joined(parts, len(parts[0].shape) - 1), leaf
        if flax and leaf == "weight":
            own_leaf = "embedding" if role in _TABLES else "scale" if role.endswith("_norm") else "kernel"
        is_transposed = _is_transposed(spec.family, bool(prefix), own_leaf)
        stored[f"{module}.{own_leaf}"] = tensor.transposed() if is_transposed else tensor
    return stored


def _is_transposed(family: Family, in_layer: bool, leaf: str) -> bool:
    """PyTorch stores [outputs, inputs], except in GPT-2's layers, and a `kernel` is always the other way round.
    Shapes cannot tell: square matrices fit either way."""
    return (family == "gpt2" and in_layer) == (leaf == "kernel")


def _rename(stored: Mapping[str, Tensor], family: Family) -> Iterator[tuple[str, str, Tensor]]:
    for stored_name, stored_tensor in stored.items():
        # Training wrappers leave the first two prefixes, and OpenAI's graph the third. A bare model omits the last.
        name = re.sub(r"^(module\.|_orig_mod\.|model/)*(transformer\.)?", "", stored_name).replace("/", ".")
        if _IGNORED.fullmatch(name):
            continue
        match = _NAME.fullmatch(f"{name}.weight" if name in ("wte", "wpe") else name)
        layer, module, leaf = match.groups() if match else (None, "", "")
        role = (_TOP if layer is None else _LAYER[family]).get(module)
        if role is None or leaf not in _LEAVES or not stored_tensor.shape:
            yield stored_name, stored_name, stored_tensor
            continue
        tensor = stored_tensor.squeezed(1 if _LEAVES[leaf] == "bias" else 2)  # Keras and OpenAI add an axis
        if _is_transposed(family, layer is not None, leaf):
            tensor = tensor.transposed()
        prefix, parts = "" if layer is None else f"layers.{layer}.", role.split()
        for index, part in enumerate(parts):
            columns = slice(*(tensor.shape[-1] * edge // len(parts) for edge in (index, index + 1)))
            yield (
                f"{prefix}{part}.{_LEAVES[leaf]}",
                stored_name,
                tensor[*[slice(None)] * (len(tensor.shape) - 1), columns],
            )
