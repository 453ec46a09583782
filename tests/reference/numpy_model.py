"""The families in float64, written from their Hugging Face tensors and sharing no code with the engine."""

import math

import numpy as np

ACTIVATIONS = {
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
# From GPT-2's name for a module to GPT-NeoX's.
NEOX_NAMES = {
    "transformer.wte": "gpt_neox.embed_in",
    "transformer.ln_f": "gpt_neox.final_layer_norm",
    "transformer.h.": "gpt_neox.layers.",
    "lm_head": "embed_out",
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_attn": "attention.query_key_value",
    "attn.c_proj": "attention.dense",
    "mlp.c_fc": "mlp.dense_h_to_4h",
    "mlp.c_proj": "mlp.dense_4h_to_h",
}


def renamed(name, replacements):
    for old, new in replacements.items():
        name = name.replace(old, new)
    return name


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def round_to_int16(vectors):
    """Keys or values as the CPU's 16-bit cache holds them: each one's largest feature is 32,767 steps."""
    largest = np.abs(vectors).max(-1, keepdims=True)
    return np.rint(vectors * (np.float32(32767) / largest)) * np.float64(largest) / 32767


def logits(config, tensors, tokens, int16_cache=False):
    """[len(tokens), vocabulary], by one full pass with no cache."""
    as_gpt2 = {new: old for old, new in NEOX_NAMES.items()}
    w = {renamed(name, as_gpt2).removeprefix("transformer."): each.astype(np.float64) for name, each in tensors.items()}
    family, count = config["model_type"], len(tokens)
    is_j, is_neox = family in ("gptj", "codegen"), family == "gpt_neox"
    heads = config.get("n_head") or config.get("num_heads") or config["num_attention_heads"]
    layers = config.get("n_layer") or config.get("num_layers") or config["num_hidden_layers"]
    activation = config.get("hidden_act", "gelu") if is_neox else config.get("activation_function", "gelu_new")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ (w[f"{name}.weight"] if family == "gpt2" else w[f"{name}.weight"].T) + w.get(f"{name}.bias", 0)

    def rotate(x):
        if is_neox:
            dims = int(x.shape[-1] * config["rotary_pct"])
            real, imaginary = slice(0, dims // 2), slice(dims // 2, dims)
        else:
            dims = config["rotary_dim"]
            real, imaginary = slice(0, dims, 2), slice(1, dims, 2)
        frequencies = config.get("rotary_emb_base", 10000.0) ** (-np.arange(0, dims, 2) / dims)
        pairs = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * np.arange(count)[:, None] * frequencies)
        x[..., real], x[..., imaginary] = pairs.real, pairs.imag

    def attention(x, layer):
        name = f"h.{layer}.attn" + (".attention" if family == "gpt_neo" else "")
        if family == "gpt2":
            parts = np.split(dense(x, f"{name}.c_attn"), 3, -1)
        elif is_neox:
            fused = dense(x, f"{name}.c_attn").reshape(count, heads, 3, -1)
            parts = [fused[:, :, place] for place in (0, 1, 2)]
        elif family == "codegen":
            fused = dense(x, f"{name}.qkv_proj").reshape(count, config.get("mp_num", 4), 3, -1)
            parts = [fused[:, :, place] for place in (0, 2, 1)]
        else:
            parts = [dense(x, f"{name}.{letter}_proj") for letter in "qkv"]
        q, k, v = (part.reshape(count, heads, -1).swapaxes(0, 1) for part in parts)
        if is_j or is_neox:
            rotate(q)
            rotate(k)
        if int16_cache:
            k = round_to_int16(k)
            v = round_to_int16(v)
        scores = q @ k.swapaxes(1, 2) / (1 if family == "gpt_neo" else math.sqrt(q.shape[-1]))
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        is_local = family == "gpt_neo" and config["attention_layers"][layer] == "local"
        scores[:, (distance < 0) | (distance >= (config["window_size"] if is_local else count))] = -np.inf
        mixed = (np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(count, -1)
        return dense(mixed, f"{name}.c_proj" if family == "gpt2" or is_neox else f"{name}.out_proj")

    def mlp(x, layer):
        first, second = ("fc_in", "fc_out") if is_j else ("c_fc", "c_proj")
        inner = ACTIVATIONS[activation](dense(x, f"h.{layer}.mlp.{first}"))
        return dense(inner, f"h.{layer}.mlp.{second}")

    x = w["wte.weight"][tokens] + (w["wpe.weight"][:count] if "wpe.weight" in w else 0)
    for layer in range(layers):
        normed = norm(x, f"h.{layer}.ln_1")
        attended = x + attention(normed, layer)
        mlp_input = x if is_neox and config.get("use_parallel_residual", True) else attended
        x = attended + mlp(normed if is_j else norm(mlp_input, f"h.{layer}.ln_2"), layer)
    return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T + w.get("lm_head.bias", 0)
