"""`write_gguf.py FOLDER OUTPUT` writes a GPT-2 as float32 GGUF with no tokenizer, for timing llama.cpp on token ids."""

import json
import sys
from pathlib import Path

import gguf
from safetensors.numpy import load_file

folder, output = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
writer = gguf.GGUFWriter(output, "gpt2")
writer.add_block_count(config["n_layer"])
writer.add_context_length(config["n_positions"])
writer.add_embedding_length(config["n_embd"])
writer.add_feed_forward_length(4 * config["n_embd"])
writer.add_head_count(config["n_head"])
writer.add_layer_norm_eps(config["layer_norm_epsilon"])
writer.add_tokenizer_model("none")
writer.add_vocab_size(config["vocab_size"])
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
for name, tensor in load_file(folder / "model.safetensors").items():
    if not name.endswith(".attn.bias"):
        renamed = names.get_name(name, (".weight", ".bias")) or names.get_name(
            f"transformer.{name}", (".weight", ".bias")
        )
        writer.add_tensor(renamed, tensor.T.copy() if name.startswith("h.") else tensor)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
