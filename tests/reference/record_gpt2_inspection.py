"""Writes gpt2_inspection.json: GPT-2's perplexity, hidden states, loss and gradient, by transformers in float32.

It needs torch and transformers. Run it from the clone's root, as `python -m tests.reference.record_gpt2_inspection`.
"""

import json
import math
from pathlib import Path

import torch
import transformers

from tests.reference.record_transformers import LOGBOOK, MODELS

TEXT = LOGBOOK[:700] + "\n"
CONTEXT = 64
STRIDE = 32
FEATURE_STEP = 96  # one in this many of a hidden state's features is kept
LOGIT_STEP = 5000


def perplexity(model, ids):
    """By the sliding window. The softmax is in float64, as for the recorded log-probabilities."""
    total = 0.0
    done = 1
    for start in range(0, len(ids), STRIDE):
        window = torch.tensor([ids[start : start + CONTEXT]])
        stop = start + window.shape[1]
        logprobs = model(window).logits[0].double().log_softmax(-1)
        total -= sum(float(logprobs[place - start - 1, ids[place]]) for place in range(done, stop))
        done = stop
        if done == len(ids):
            break
    return {"text": TEXT, "context": CONTEXT, "tokens": len(ids) - 1, "value": math.exp(total / (len(ids) - 1))}


def forward(model, ids):
    output = model(torch.tensor([ids]), output_hidden_states=True)
    states = torch.cat(output.hidden_states).double()
    return {
        "tokens": ids,
        "feature_step": FEATURE_STEP,
        "hidden_states": states[..., ::FEATURE_STEP].round(decimals=5).tolist(),
        "norms": states.norm(dim=-1).round(decimals=4).tolist(),
        "logit_step": LOGIT_STEP,
        "logits": output.logits[0, :, ::LOGIT_STEP].double().round(decimals=4).tolist(),
    }


def training(model, batch):
    tokens = torch.tensor(batch)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    norm = math.hypot(*(float(parameter.grad.double().norm()) for parameter in model.parameters()))
    return {"tokens": batch, "loss": loss.item(), "gradient_norm": norm, "parameters": model.num_parameters()}


if __name__ == "__main__":
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained(MODELS["gpt2"], dtype=torch.float32).eval()
    text_ids = transformers.AutoTokenizer.from_pretrained(MODELS["gpt2"])(TEXT).input_ids
    recorded = {"made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32"}
    with torch.no_grad():
        recorded["perplexity"] = perplexity(gpt2, text_ids)
        recorded["forward"] = forward(gpt2, text_ids[:4])
    recorded["training"] = training(gpt2, [text_ids[:12], text_ids[12:24]])
    Path(__file__).with_name("gpt2_inspection.json").write_text(json.dumps(recorded) + "\n")
