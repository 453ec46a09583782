"""Cuts a tiny GPT-NeoX into the files that gpt-neox saves."""

import json
import re

import numpy as np

from tests.tiny import byte_tokenizer
from tests.torch_files import save_torch

ROW_PARALLEL = ("attention.dense", "mlp.dense_4h_to_h")


def native_settings(config):
    """gpt-neox's keys for a config of transformers."""
    return {
        "num_layers": config["num_hidden_layers"],
        "hidden_size": config["hidden_size"],
        "intermediate_size": config["intermediate_size"],
        "num_attention_heads": config["num_attention_heads"],
        "max_position_embeddings": config["max_position_embeddings"],
        "pos_emb": "rotary",
        "rotary_pct": config["rotary_pct"],
        "gpt_j_residual": config.get("use_parallel_residual", True),
        "no_weight_tying": not config.get("tie_word_embeddings"),
    }


def place_of(name, layers):
    """A tensor's layer index, and its name in that layer."""
    if block := re.fullmatch(r"gpt_neox\.layers\.(\d+)\.(.+)", name):
        return int(block[1]) + 2, block[2]
    module, leaf = name.split(".")[-2:]
    index, own = {
        "embed_in": (0, "word_embeddings"),
        "wpe": (0, "position_embeddings"),
        "final_layer_norm": (layers + 3, "norm"),
        "embed_out": (layers + 4, "final_linear"),
    }[module]
    return index, f"{own}.{leaf}"


def cut(name, values, ranks, parallel, row_head):
    """Each rank's part. Summed biases and averaged norms differ between ranks."""
    module, _, leaf = name.rpartition(".")
    drift = np.random.default_rng(0).normal(0, 0.05, (ranks, len(values))).astype("f")
    drift -= drift.mean(0)
    if "norm" in module:
        return list(values + drift)
    if module == "position_embeddings":
        return [values] * ranks
    if module in ROW_PARALLEL and leaf == "bias":
        return list(values / ranks + drift) if parallel else [values] * ranks
    return np.split(values, ranks, int(module in ROW_PARALLEL or (row_head and module == "final_linear")))


def save_native(tiny, run, *, ranks=2, pipeline=True, step=10, row_head=False, new_names=False, **settings):
    """Writes one step, `latest` and a tokenizer. Returns the step's folder, which has the only config."""
    folder = run / f"global_step{step}"
    (folder / "configs").mkdir(parents=True)
    settings = native_settings(tiny.config) | settings
    layers = [{} for _ in range(ranks)]
    for whole_name, values in tiny.tensors.items():
        index, name = place_of(whole_name, settings["num_layers"])
        parts = cut(name, values, ranks, settings["gpt_j_residual"], row_head)
        if new_names:
            name = name.replace("dense_h_to_4h", "linear1").replace("dense_4h_to_h", "linear2")
        for own, part in zip(layers, parts, strict=True):
            own.setdefault(index, {})[name] = part
    for rank, own in enumerate(layers):
        own[2]["attention.rotary_emb.inv_freq"] = np.zeros(3, "f")
        module = {f"sequential.{index}.{name}": part for index, layer in own.items() for name, part in layer.items()}
        state = {"module": None if pipeline else module, "csr_tensor_module_names": set()}
        state["args"] = {"num_attention_heads": tiny.config["num_attention_heads"]}
        save_torch(state, folder / f"mp_rank_{rank:02}_model_states.pt")
        for index, layer in own.items() if pipeline else ():
            save_torch(layer, folder / f"layer_{index:02}-model_{rank:02}-model_states.pt")
    (folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt").write_text("never read")
    (folder / "configs/model.yml").write_text(json.dumps(settings))
    (run / "latest").write_text(folder.name)
    byte_tokenizer().save(str(run / "tokenizer.json"))
    return folder
