"""Configs of the original tools, and checkpoints in their formats, made from a tiny model."""

import json
import struct

import google_crc32c
import numpy as np

NEO_2_7B = {
    "n_head": 20,
    "n_vocab": 50257,
    "n_embd": 2560,
    "n_layer": 32,
    "n_ctx": 2048,
    "ada_epsilon1": "1e-30",
    "attention_types": [[["global", "local"], 16]],
    "datasets": [["pile", None, None, None]],
    "mesh_shape": "x:64,y:4",
    "layout": "batch:x,embd:y",
    "model_path": "gs://neo-d/models/GPT3_2-7B",
}
GPT_J_6B = {
    "layers": 28,
    "d_model": 4096,
    "n_heads": 16,
    "n_vocab": 50400,
    "norm": "layernorm",
    "pe": "rotary",
    "pe_rotary_dims": 64,
    "seq": 2048,
    "cores_per_replica": 8,
    "tpu_size": 256,
}


def write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values, indent=4))
    return path


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def checksum(content):
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_bundle(prefix, tensors):
    """A TensorFlow bundle of one data file. `tensors` are pairs of name and array, so that they can be streamed."""
    entries, table = {b"": b"\x08\x01"}, b""
    with open(f"{prefix}.data-00000-of-00001", "wb") as data:
        for name, array in tensors:
            content, dtype = array.tobytes(), {"float32": 1, "int64": 9, "bfloat16": 14}[array.dtype.name]
            shape = b"".join(b"\x12" + varint(1 + len(varint(size))) + b"\x08" + varint(size) for size in array.shape)
            entries[name.encode()] = (
                bytes([8, dtype, 0x12, len(shape)]) + shape + b"\x20" + varint(data.tell())
                + b"\x28" + varint(len(content)) + b"\x35" + checksum(content)
            )  # fmt: skip
            data.write(content)

    def add_block(pairs):
        nonlocal table
        block = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
        block += struct.pack("<IIB", 0, 1, 0)
        handle, table = varint(len(table)) + varint(len(block) - 1), table + block + checksum(block)
        return handle

    ordered = sorted(entries.items())
    blocks = [ordered[start : start + 8] for start in range(0, len(ordered), 8)]
    index = [(block[-1][0], add_block(block)) for block in blocks]
    footer = (add_block([]) + add_block(index)).ljust(40, b"\0") + struct.pack("<Q", 0xDB4775248B80FB57)
    with open(f"{prefix}.index", "wb") as file:
        file.write(table + footer)


def mesh_tensorflow_variables(tensors):
    """A Hugging Face GPT-Neo's tensors as gpt-neo names them."""
    renames = {
        "transformer.": "gpt2/",
        "h.": "h",
        ".attn.attention.out_proj.bias": "/attn/compute_output_bias/o_b",
        **{f".attn.attention.{name}_proj.weight": f"/attn/{name[0]}" for name in ("q", "k", "v", "out")},
        ".ln_": "/norm_",
        ".mlp.": "/mlp/conv1d_main/",
        "wte.weight": "wte",
        "wpe.weight": "wpe",
    }
    for name, array in tensors.items():
        is_norm, is_matrix = "ln_" in name, "proj" in name or "c_fc" in name
        for old, new in renames.items():
            name = name.replace(old, new)  # noqa: PLW2901
        leaves = ("/g", "/b") if is_norm else ("/kernel", "/bias")
        yield name.replace(".weight", leaves[0]).replace(".bias", leaves[1]), array.T if is_matrix else array


def save_as_gpt_neo(tiny, folder, step=1000, **settings):
    """With the config of a 256-chip pod and a bucket that is gone, as people have it."""
    config = NEO_2_7B | {"n_head": 4, "n_vocab": tiny.config["vocab_size"], "n_embd": 48, "n_layer": 2, "n_ctx": 96}
    config |= {"attention_types": [[["global", "local"], 1]], "local_attention_radius": 7, "datasets": ["mine"]}
    path = write_json(folder / "config.json", config | settings)
    variables = dict(mesh_tensorflow_variables(tiny.tensors))
    slots = {f"{name}/adam_m": np.zeros_like(array, np.float32) for name, array in variables.items()}
    write_bundle(folder / f"model.ckpt-{step}", (variables | slots | {"global_step": np.int64(step)}).items())
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "/home/gone/model.ckpt-{step}"\n')
    return path


def flax_tree(tiny):
    tree = {}
    for name, array in tiny.tensors.items():
        *modules, leaf = name.split(".")
        if leaf == "weight":
            leaf = "embedding" if modules[-1] in ("wte", "wpe") else "scale" if array.ndim == 1 else "kernel"
        node = tree
        for module in modules:
            node = node.setdefault(module, {})
        node[leaf] = np.ascontiguousarray(array.T) if leaf == "kernel" else array
    return tree


def damaged_versions(path, count):
    """Rewrites the file `count` times, each with one byte changed, and some of them cut short."""
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for _ in range(count):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        path.write_bytes(damaged[: random.integers(len(whole))] if random.random() < 0.1 else damaged)
        yield
