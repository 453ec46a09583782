"""Small random checkpoints, laid out as transformers saves them."""

import json
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.reference import numpy_model

# make_tiny also takes "gpt_neox" and "codegen", from which the tests that loop over these would learn nothing more.
FAMILIES = ("gpt2", "gpt_neo", "gptj")
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "a")]
END = 256 + len(MERGES)
TOKENS = END + 1
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@dataclass
class Tiny:
    folder: Path
    config: dict
    tensors: dict

    def __fspath__(self):
        return str(self.folder)

    def save(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.folder / "model.safetensors")
        return self

    def logits(self, tokens):
        return numpy_model.logits(self.config, self.tensors, tokens)

    def check(self, completion, tolerance=1e-4):
        """Asserts that a greedy completion with log-probabilities is the reference's."""
        tokens, start = completion.prompt_tokens + completion.tokens, len(completion.prompt_tokens)
        logprobs = numpy_model.log_softmax(self.logits(tokens))[:-1]
        assert completion.tokens == logprobs[start - 1 :].argmax(-1).tolist()
        expected = logprobs[range(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(completion.prompt_logprobs + completion.logprobs, expected, atol=tolerance, rtol=0)


def vocabulary():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES), "<|endoftext|>"]
    return {word: index for index, word in enumerate(words)}


def byte_tokenizer():
    tokenizer = Tokenizer(models.BPE(vocabulary(), MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def make_tiny(
    folder, family="gpt2", *, layers=2, heads=4, head_dim=12, vocab=TOKENS, context=96, window=7, dtype="float32",
    tokenizer=True, seed=0, **settings,
):  # fmt: skip
    random, width, tensors = np.random.default_rng(seed), heads * head_dim, {}
    is_neo, is_j = family == "gpt_neo", family in ("gptj", "codegen")
    mlp = settings.get("n_inner") or settings.get("intermediate_size") or 4 * width

    def add(name, *shape, scale=0.1, mean=0.0):
        tensors[name] = random.normal(mean, scale, shape).astype(DTYPES[dtype])

    def norm(name):
        add(f"{name}.weight", width, mean=1.0)
        add(f"{name}.bias", width)

    def dense(name, inputs, outputs, bias=True):
        add(f"{name}.weight", *((inputs, outputs) if family == "gpt2" else (outputs, inputs)), scale=inputs**-0.5)
        if bias:
            add(f"{name}.bias", outputs)

    add("transformer.wte.weight", vocab, width, scale=0.3)
    norm("transformer.ln_f")
    if is_j:
        dense("lm_head", width, vocab)
    elif family == "gpt_neox":
        if not settings.get("tie_word_embeddings"):
            dense("lm_head", width, vocab, bias=False)
    else:
        add("transformer.wpe.weight", context, width, scale=0.3)
    for layer in range(layers):
        block = f"transformer.h.{layer}"
        for name in ["ln_1"] if is_j else ["ln_1", "ln_2"]:
            norm(f"{block}.{name}")
        if family == "gpt2":
            dense(f"{block}.attn.c_attn", width, 3 * width)
            dense(f"{block}.attn.c_proj", width, width)
        elif family == "gpt_neox":
            dense(f"{block}.attn.c_attn", width, 3 * width, bias=settings.get("attention_bias", True))
            dense(f"{block}.attn.c_proj", width, width, bias=settings.get("attention_bias", True))
        elif family == "codegen":
            dense(f"{block}.attn.qkv_proj", width, 3 * width, bias=False)
            dense(f"{block}.attn.out_proj", width, width, bias=False)
        else:
            for part in ("q", "k", "v", "out"):
                dense(f"{block}.attn{'.attention' * is_neo}.{part}_proj", width, width, bias=is_neo and part == "out")
        dense(f"{block}.mlp.{'fc_in' if is_j else 'c_fc'}", width, mlp)
        dense(f"{block}.mlp.{'fc_out' if is_j else 'c_proj'}", mlp, width)

    config = {"model_type": family, "vocab_size": vocab, "eos_token_id": END}
    if is_neo:
        config |= {"num_layers": layers, "num_heads": heads, "hidden_size": width, "max_position_embeddings": context}
        config |= {"attention_layers": (["global", "local"] * layers)[:layers], "window_size": window}
    elif family == "gpt_neox":
        config |= {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
        config |= {"max_position_embeddings": context, "intermediate_size": mlp, "rotary_pct": 0.5}
        tensors = {numpy_model.renamed(name, numpy_model.NEOX_NAMES): tensor for name, tensor in tensors.items()}
    else:
        config |= {"n_layer": layers, "n_head": heads, "n_embd": width, "n_positions": context}
    if is_j:
        config["rotary_dim"] = 4
    tiny = Tiny(Path(folder), config | settings, tensors).save()
    if tokenizer:
        byte_tokenizer().save(str(tiny.folder / "tokenizer.json"))
    return tiny


def random_prompts(seed, lengths, vocab=TOKENS):
    random = np.random.default_rng(seed)
    return [random.integers(0, vocab, length).tolist() for length in lengths]
