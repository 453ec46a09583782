"""GPT-NeoX's names in transformers. The fused matrix has each head's query, key and value together."""

from collections.abc import Sequence

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.interleaved import join_turns, split_turns
from launcher.checkpoints.layouts.modules import QKV, ModuleNames
from launcher.checkpoints.tensor import Tensor
from launcher.spec import ModelSpec


def _split_qkv(fused: Tensor, spec: ModelSpec) -> list[Tensor]:
    return split_turns(fused, spec, spec.heads)


def _join_qkv(parts: Sequence[Tensor], spec: ModelSpec) -> Tensor:
    return join_turns(parts, spec, spec.heads)


NAMES = ModuleNames(
    layer={
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "mlp_norm",
        "attention.query_key_value": QKV,
        "attention.dense": "attention_out",
        "mlp.dense_h_to_4h": "mlp_in",
        "mlp.dense_4h_to_h": "mlp_out",
    },
    # A state dict of transformers 5 has the head under its second name, which only save_pretrained changes back.
    top={"embed_in": "embedding", "final_layer_norm": "final_norm", "embed_out": "head", "lm_head": "head"},
    base="gpt_neox",
    blocks="layers",
    ignored=r"layers\.\d+\.attention\.(bias|masked_bias|causal_mask)|(.*\.)?rotary_emb\.inv_freq|v_head\..*",
    split_qkv=_split_qkv,
    join_qkv=_join_qkv,
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
