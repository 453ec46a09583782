"""Writes transformers.json: what transformers computes in float32 for the real models, or for those that are named.

It needs torch and transformers.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

MODELS = {
    "gpt-neo-125m": "EleutherAI/gpt-neo-125m",
    "gpt2": "openai-community/gpt2",
    "pythia-70m": "EleutherAI/pythia-70m",
}
NEW_TOKENS = 24
TRADES = ["pilot", "cooper", "weaver", "surveyor", "baker", "printer", "mason"]
GOODS = ["salt", "rope", "lamp oil", "timber", "flour"]
LOGBOOK = " ".join(
    f"On day {day} the {TRADES[day % 7]} brought {3 * day + 2} crates of {GOODS[day % 5]} to the harbour."
    for day in range(1, 42)
)
PROMPTS = [
    "The lighthouse keeper said",
    "灯台守は海を見て、こう言った。Смотритель маяка сказал: «Доброе утро» 🌊",
    LOGBOOK[:1085],  # decoding crosses GPT-Neo's window of 256
    LOGBOOK,  # several prefill steps, and past the end of a local layer's ring
]


def record(repository):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
    for prompt in PROMPTS:
        tokens = tokenizer(prompt).input_ids
        length = len(tokens)
        for _ in range(NEW_TOKENS):
            logits = model(torch.tensor([tokens]), use_cache=False).logits[0]
            tokens.append(int(logits[-1].argmax()))
        logprobs = logits.double().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        yield {
            "prompt": prompt,
            "prompt_tokens": tokens[:length],
            "tokens": tokens[length:],
            "text": tokenizer.decode(tokens[length:], clean_up_tokenization_spaces=False),
            "logprobs": [round(value, 5) for value in logprobs.tolist()],
        }


if __name__ == "__main__":
    path = Path(__file__).with_name("transformers.json")
    cases = json.loads(path.read_text("utf-8"))["cases"]
    with torch.no_grad():
        cases |= {name: list(record(MODELS[name])) for name in sys.argv[1:] or MODELS}
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    content = json.dumps({"made_with": made_with, "cases": cases}, ensure_ascii=False)
    path.write_text(content + "\n", encoding="utf-8")
