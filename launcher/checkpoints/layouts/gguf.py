"""llama.cpp's names for GPT-2 and GPT-NeoX. Matrices are [outputs, inputs]."""

from launcher.checkpoints.layouts.base import Layout
from launcher.checkpoints.layouts.modules import QKV, ModuleNames

NAMES = ModuleNames(
    layer={
        "attn_norm": "attention_norm",
        "attn_qkv": QKV,
        "attn_output": "attention_out",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp_in",
        "ffn_down": "mlp_out",
    },
    top={"token_embd": "embedding", "position_embd": "positions", "output_norm": "final_norm", "output": "head"},
    blocks="blk",
)
LAYOUT = Layout(NAMES.recognises, NAMES.to_canonical)
