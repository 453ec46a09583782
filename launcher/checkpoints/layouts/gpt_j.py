"""GPT-J's names in transformers."""

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.modules import ModuleNames

NAMES = ModuleNames(
    layer={
        "ln_1": "attention_norm",
        "ln_2": "mlp_norm",
        "attn.q_proj": "query",
        "attn.k_proj": "key",
        "attn.v_proj": "value",
        "attn.out_proj": "attention_out",
        "mlp.fc_in": "mlp_in",
        "mlp.fc_out": "mlp_out",
    },
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
