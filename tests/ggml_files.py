"""Writes tiny models as ggml's examples and llm.c do, from the descriptions of their files."""

import re
import struct

import gguf
import numpy as np

from launcher.tokenizer.byte_level import token_bytes
from tests.tiny import vocabulary

F32, F16, Q4_0, Q4_1, Q5_0, Q8_0 = 0, 1, 2, 3, 6, 8
GPT2_MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


def with_linear_modules(tensors, modules=GPT2_MATRICES):
    """GPT-2's tensors with these modules' matrices as [outputs, inputs]."""
    endings = tuple(f"{module}.weight" for module in modules)
    return {name: values.T.copy() if name.endswith(endings) else values for name, values in tensors.items()}


def quantised(matrix, kind, version):
    """A matrix's bytes, and the values that they stand for."""
    if kind in (F32, F16):
        stored = matrix.astype("<f4" if kind == F32 else "<f2")
        return stored.tobytes(), stored.astype("f")
    if version == 2:
        blocks = gguf.quantize(np.ascontiguousarray(matrix), gguf.GGMLQuantizationType(kind))
        return blocks.tobytes(), gguf.dequantize(blocks, gguf.GGMLQuantizationType(kind))
    content, values = b"", []
    for block in matrix.reshape(-1, 32):
        least = block.min() if kind == Q4_1 else np.float32(0)
        scale = np.abs(block - least).max() / {Q4_0: 7, Q4_1: 15, Q8_0: 127}[kind]
        steps = np.rint((block - least) / scale).astype(np.int8)
        values.append(scale * steps + least)
        content += scale.tobytes() + (least.tobytes() if kind == Q4_1 else b"")
        if kind == Q8_0:
            content += steps.tobytes()
            continue
        nibbles = (steps + (8 if kind == Q4_0 else 0)).tolist()
        pairs = [(2 * j, 2 * j + 1) if version == 0 else (j, j + 16) for j in range(16)]
        content += bytes(nibbles[low] + 16 * nibbles[high] for low, high in pairs)
    return content, np.reshape(values, matrix.shape)


def _openai_name(name):
    name = re.sub(r"^transformer\.(h)?\.?", r"model.\1", name).replace(".", "/")
    if "/wte/" in name or "/wpe/" in name:
        return name.removesuffix("/weight")
    return name.replace("/bias", "/b").replace("/weight", "/g" if "ln_" in name else "/w")


def save_ggml(tiny, path, kind=F32, version=2, transposed=GPT2_MATRICES, tokens=None):
    """Writes the file, and returns the tensors that it stands for, as transformers has them."""
    config = tiny.config
    is_j = config["model_type"] == "gptj"
    sizes = [config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")]
    words = [0x67676D6C, *sizes, *([config["rotary_dim"]] if is_j else []), 1000 * version + kind, sizes[0]]
    content = struct.pack(f"<{len(words)}i", *words)
    for token in tokens or map(token_bytes, vocabulary()):
        content += struct.pack("<i", len(token)) + token
    meant = {}
    for name, values in with_linear_modules(tiny.tensors, transposed).items():
        own_kind = kind if values.ndim == 2 and "wpe" not in name else F32
        data, meant[name] = quantised(values, own_kind, version)
        stored_name = (name if is_j else _openai_name(name)).encode()
        content += struct.pack(f"<{3 + values.ndim}i", values.ndim, len(stored_name), own_kind, *values.shape[::-1])
        content += stored_name + data
    path.write_bytes(content)
    return with_linear_modules(meant, transposed)


def save_llmc(tiny, path, version=3, padding=5):
    config = tiny.config
    tensors = {name.removeprefix("transformer."): each for name, each in with_linear_modules(tiny.tensors).items()}
    sizes = [config[key] for key in ("n_positions", "vocab_size", "n_layer", "n_head", "n_embd")]
    parts = [np.pad(tensors["wte.weight"], ((0, padding), (0, 0))), tensors["wpe.weight"]]
    for module in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        for leaf in ("weight", "bias"):
            parts += [tensors[f"h.{layer}.{module}.{leaf}"] for layer in range(config["n_layer"])]
    parts += [tensors["ln_f.weight"], tensors["ln_f.bias"]]
    header = struct.pack("<8i", 20240326, version, *sizes, config["vocab_size"] + padding).ljust(1024, b"\0")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header + b"".join(part.tobytes() for part in parts))


def save_llmc_tokenizer(path):
    tokens = list(map(token_bytes, vocabulary()))
    header = struct.pack("<4i", 20240328, 2, len(tokens), len(tokens) - 1).ljust(1024, b"\0")
    path.write_bytes(header + b"".join(bytes([len(token)]) + token for token in tokens))
