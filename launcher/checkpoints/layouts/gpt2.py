"""GPT-2's names, in transformers and in OpenAI's graph."""

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.modules import QKV, ModuleNames

NAMES = ModuleNames(
    layer={
        "ln_1": "attention_norm",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp_in",
        "mlp.c_proj": "mlp_out",
        "attn.c_attn": QKV,
        "attn.c_proj": "attention_out",
    },
    conv1d=True,
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
