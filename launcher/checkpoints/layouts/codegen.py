"""CodeGen's names in transformers. The fused matrix has each TPU core's queries, values and keys, in that order."""

from collections.abc import Sequence

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.interleaved import join_turns, split_turns
from launcher.checkpoints.layouts.modules import QKV, ModuleNames
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError
from launcher.spec import ModelSpec


def _split_qkv(fused: Tensor, spec: ModelSpec) -> list[Tensor]:
    if spec.qkv_cores is None:
        raise InputError(
            f"{fused.file} holds a CodeGen, and does not match the config of a {spec.family}, which has no place for "
            "qkv_proj. Use the config that these weights were made with."
        )
    query, value, key = split_turns(fused, spec, spec.qkv_cores)
    return [query, key, value]


def _join_qkv(parts: Sequence[Tensor], spec: ModelSpec) -> Tensor:
    assert spec.qkv_cores is not None
    query, key, value = parts
    return join_turns([query, value, key], spec, spec.qkv_cores)


NAMES = ModuleNames(
    layer={
        "ln_1": "attention_norm",
        "attn.qkv_proj": QKV,
        "attn.out_proj": "attention_out",
        "mlp.fc_in": "mlp_in",
        "mlp.fc_out": "mlp_out",
    },
    split_qkv=_split_qkv,
    join_qkv=_join_qkv,
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
