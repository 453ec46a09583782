"""The three families in float64, written from their Hugging Face tensors and sharing no code with the engine."""

import math

import numpy as np

ACTIVATIONS = {
    "gelu_new": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logits(config, tensors, tokens):
    """[len(tokens), vocabulary], by one full pass with no cache."""
    w = {name.removeprefix("transformer."): tensor.astype(np.float64) for name, tensor in tensors.items()}
    family, count = config["model_type"], len(tokens)
    heads, layers = config.get("n_head") or config["num_heads"], config.get("n_layer") or config["num_layers"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ (w[f"{name}.weight"] if family == "gpt2" else w[f"{name}.weight"].T) + w.get(f"{name}.bias", 0)

    def rotate(x):
        dims = config["rotary_dim"]
        pairs = x[..., 0:dims:2] + 1j * x[..., 1:dims:2]
        pairs = pairs * np.exp(1j * np.arange(count)[:, None] * 10000.0 ** (-np.arange(0, dims, 2) / dims))
        x[..., 0:dims:2], x[..., 1:dims:2] = pairs.real, pairs.imag

    def attention(x, layer):
        name = f"h.{layer}.attn" + (".attention" if family == "gpt_neo" else "")
        if family == "gpt2":
            parts = np.split(dense(x, f"{name}.c_attn"), 3, -1)
        else:
            parts = [dense(x, f"{name}.{letter}_proj") for letter in "qkv"]
        q, k, v = (part.reshape(count, heads, -1).swapaxes(0, 1) for part in parts)
        if family == "gptj":
            rotate(q)
            rotate(k)
        scores = q @ k.swapaxes(1, 2) / (1 if family == "gpt_neo" else math.sqrt(q.shape[-1]))
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        is_local = family == "gpt_neo" and config["attention_layers"][layer] == "local"
        scores[:, (distance < 0) | (distance >= (config["window_size"] if is_local else count))] = -np.inf
        mixed = (np.exp(log_softmax(scores)) @ v).swapaxes(0, 1).reshape(count, -1)
        return dense(mixed, f"{name}.c_proj" if family == "gpt2" else f"{name}.out_proj")

    def mlp(x, layer):
        first, second = ("fc_in", "fc_out") if family == "gptj" else ("c_fc", "c_proj")
        inner = ACTIVATIONS[config.get("activation_function", "gelu_new")](dense(x, f"h.{layer}.mlp.{first}"))
        return dense(inner, f"h.{layer}.mlp.{second}")

    x = w["wte.weight"][tokens] + (0 if family == "gptj" else w["wpe.weight"][:count])
    for layer in range(layers):
        normed = norm(x, f"h.{layer}.ln_1")
        x = x + attention(normed, layer)
        x = x + mlp(normed if family == "gptj" else norm(x, f"h.{layer}.ln_2"), layer)
    return norm(x, "ln_f") @ w.get("lm_head.weight", w["wte.weight"]).T + w.get("lm_head.bias", 0)
