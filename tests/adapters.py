"""Adapters for the tiny models, laid out as peft saves them, each with the model that it makes in float64."""

import json
import os
import re
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from launcher.options import ModelOptions, RunOptions
from launcher.preflight.stages import Preflight

PREFIX = "base_model.model."
BLOCK_MATRICES = r".*\.\d+\.(attn|attention|mlp)\..*"


def preflight_of(config, precision="auto", **options):
    options = {name: value if name == "step" else os.fspath(value) for name, value in options.items()}
    return Preflight(ModelOptions(os.fspath(config), **options), RunOptions(precision))


def save_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6} | config))
    save_file(
        {name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


def random_lora(tiny, targets=BLOCK_MATRICES, *, rank=3, scale=2, dora=False, seed=1):
    """A LoRA's tensors, and the base's with it. `scale` is a number, or a function of the module's name."""
    random = np.random.default_rng(seed)
    base = dict(tiny.tensors)
    if "transformer.wpe.weight" in base:
        base.setdefault("lm_head.weight", base["transformer.wte.weight"])
    tensors, merged = {}, dict(base)
    for name, stored in base.items():
        module = name.removesuffix(".weight")
        if stored.ndim != 2 or not re.fullmatch(targets, module):
            continue
        is_table = module.endswith(("wte", "wpe", "embed_in"))
        is_transposed = is_table or (tiny.config["model_type"] == "gpt2" and module != "lm_head")
        matrix = (stored.T if is_transposed else stored).astype(np.float64)
        first = random.normal(0, 0.1, (rank, matrix.shape[1])).astype(np.float32)
        second = random.normal(0, 0.1, (matrix.shape[0], rank)).astype(np.float32)
        suffixes = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        tensors[f"{PREFIX}{module}.{suffixes[0]}"] = first
        tensors[f"{PREFIX}{module}.{suffixes[1]}"] = second
        matrix += (scale(module) if callable(scale) else scale) * second.astype(np.float64) @ first
        if dora:
            magnitude = random.uniform(0.5, 1.5, len(matrix)).astype(np.float32)
            tensors[f"{PREFIX}{module}.lora_magnitude_vector"] = magnitude
            matrix *= (magnitude / np.linalg.norm(matrix, axis=1))[:, None]
        merged[name] = matrix.T if is_transposed else matrix
    return tensors, merged


def saved_as(tiny, tensors, folder):
    """A plain checkpoint of a tiny model's config with other tensors."""
    floats = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    untied = {"tie_word_embeddings": False} if "lm_head.weight" in tensors else {}
    return replace(tiny, folder=folder, config=tiny.config | untied, tensors=floats).save()


def check_tensors(preflight, plain, tolerance=1e-6):
    """Asserts that a run has the tensors of a plain checkpoint, whole and in a random box each."""
    random = np.random.default_rng(0)
    ours, theirs = dict(preflight.tensors), dict(preflight_of(plain).tensors)
    for tensors in (ours, theirs):
        tensors.setdefault("head.weight", tensors["embedding.weight"])
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        expected = theirs[name].read().astype(np.float32)
        box = tuple(slice(*sorted(random.choice(size + 1, 2, replace=False).tolist())) for size in tensor.shape)
        for part, wanted in ((tensor, expected), (tensor[box], expected[box])):
            np.testing.assert_allclose(part.read().astype(np.float32), wanted, atol=tolerance, rtol=0, err_msg=name)
