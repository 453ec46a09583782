"""What each precision costs in perplexity, beside llama.cpp's, and how far we are from transformers' numbers."""

import json
import math
from typing import Any

import launcher
from benchmarks import ROOT
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import passages, tokenizer_of
from benchmarks.peers.engines import Job, Prompts
from benchmarks.peers.entrants import Entrant

MODELS = "gpt-neo-125m", "gpt2", "pythia-70m"
LOSSY = "bfloat16", "int8", "int4"
LLAMA_TYPES = {"Q8_0": "int8", "Q4_0": "int4"}
RECORDED = json.loads((ROOT / "tests/reference/transformers.json").read_text("utf-8"))["cases"]


def perplexity_of(logprobs: list[float], texts: Prompts) -> float:
    return math.exp(-sum(logprobs) / sum(len(text) - 1 for text in texts))


def our_perplexity(model: Any, texts: Prompts) -> float:
    scores = model.score((text[:1], text[1:]) for text in texts)
    return perplexity_of([score.logprob for score in scores], texts)


def llama_perplexity(name: str, precision: str, texts: Prompts) -> tuple[float, int]:
    """llama.cpp's perplexity, and the size of its file."""
    entrant = Entrant("llama_cpp_scoring", name, precision)
    path = entrant.converted()
    with entrant.running(path) as ask:
        return perplexity_of(ask(Job(texts, 0))["tokens"], texts), path.stat().st_size


def largest_difference(model: Any, cases: list[dict[str, Any]]) -> float:
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": True}
    made = model.generate([case["prompt"] for case in cases], max_new_tokens=24, **greedy)
    pairs = (
        zip(each.prompt_logprobs + each.logprobs, case["logprobs"], strict=True)
        for each, case in zip(made, cases, strict=True)
    )
    return max(abs(ours - theirs) for pair in pairs for ours, theirs in pair)


def print_row(name: str, weights: str, size: int, perplexity: float, exact: float) -> None:
    print(
        f"| {name} | {weights} | {size / 1e6:.0f} MB | {perplexity:.2f} ({perplexity / exact - 1:+.2%}) |", flush=True
    )


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--model", nargs="+", default=MODELS[:2], choices=MODELS, help="default: the first two")
    parser.add_argument("--precisions", nargs="*", default=LOSSY, choices=LOSSY, help="beside auto (default: all)")
    parser.add_argument("--llama-cpp", nargs="+", default=[], choices=LLAMA_TYPES, help="score these types of its too")
    parser.add_argument("--passages", type=int, default=200, help="how many of the file's last (default: 200)")
    parser.add_argument("--distance", action="store_true", help="also compare auto with transformers' recorded numbers")
    arguments = parser.parse_args()

    held_out = passages(arguments.text)[-arguments.passages :]  # the rounding was tuned on the file's first
    differences = {}
    print("| Model | Weights | Size | Perplexity |\n" + "|---" * 4 + "|")
    for name in arguments.model:
        texts = [each.ids for each in tokenizer_of(name).encode_batch(held_out)]
        model = launcher.load(name)
        exact = our_perplexity(model, texts)
        print(f"| {name} | `auto` | {model.weight_bytes / 1e6:.0f} MB | {exact:.2f} |", flush=True)
        if arguments.distance and name in RECORDED:
            differences[name] = largest_difference(model, RECORDED[name])
        for precision in arguments.precisions:
            model = launcher.load(name, precision=precision)
            print_row(name, f"`{precision}`", model.weight_bytes, our_perplexity(model, texts), exact)
        for kind in arguments.llama_cpp:
            perplexity, size = llama_perplexity(name, LLAMA_TYPES[kind], texts)
            print_row(name, f"llama.cpp {kind}", size, perplexity, exact)
    for name, difference in differences.items():
        print(f"{name}: largest difference from transformers {difference:.1e}")
