"""GPT-Neo's names in transformers."""

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.modules import ModuleNames

NAMES = ModuleNames(
    layer={
        "ln_1": "attention_norm",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp_in",
        "mlp.c_proj": "mlp_out",
        "attn.attention.q_proj": "query",
        "attn.attention.k_proj": "key",
        "attn.attention.v_proj": "value",
        "attn.attention.out_proj": "attention_out",
    },
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
