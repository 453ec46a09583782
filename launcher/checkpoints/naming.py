"""Hugging Face's tensor names and orientations, to the canonical ones of `ModelSpec.tensors`."""

import re
from collections.abc import Iterator, Mapping

from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief
from launcher.spec import Family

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
# Masks and tables that are not weights, and heads for other tasks, which do not affect the next token.
_IGNORED = re.compile(
    r"h\.\d+\.attn(\.attention)?\.(bias|masked_bias|embed_positions)|(multiple_choice_head|v_head)\..*"
)
_NAME = re.compile(r"(?:h\.(\d+)\.)?(.+)\.(weight|bias)")


def canonical_tensors(stored: Mapping[str, Tensor], family: Family) -> dict[str, tuple[str, Tensor]]:
    """Each tensor with its stored name. One that this family has no place for keeps that name as its key."""
    tensors: dict[str, tuple[str, Tensor]] = {}
    for stored_name, stored_tensor in stored.items():
        for name, tensor in _rename(stored_name, stored_tensor, family):
            if name in tensors:
                raise InputError(f"{tensor.file} has one tensor twice: {tensors[name][0]} and {brief(stored_name)}.")
            tensors[name] = stored_name, tensor
    return tensors


def _rename(stored_name: str, tensor: Tensor, family: Family) -> Iterator[tuple[str, Tensor]]:
    # Training wrappers leave the first two prefixes, and a bare model class omits the last.
    name = re.sub(r"^(module\.|_orig_mod\.)*(transformer\.)?", "", stored_name)
    if _IGNORED.fullmatch(name):
        return
    match = _NAME.fullmatch(name)
    layer, module, leaf = match.groups() if match else (None, "", "")
    role = (_TOP if layer is None else _LAYER[family]).get(module)
    if role is None or not tensor.shape:
        yield stored_name, tensor
        return
    # Only GPT-2's layers are stored [inputs, outputs]. Shapes cannot tell: square matrices fit either way.
    if layer is None or family != "gpt2":
        tensor = tensor.transposed()
    prefix, parts = "" if layer is None else f"layers.{layer}.", role.split()
    for index, part in enumerate(parts):
        columns = (tensor.shape[-1] * edge // len(parts) for edge in (index, index + 1))
        yield f"{prefix}{part}.{leaf}", tensor.columns(*columns)
