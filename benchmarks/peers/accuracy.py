"""How far we are from transformers' recorded numbers, and what each integer type costs, beside llama.cpp's."""

import json
import math
from pathlib import Path

import launcher
from benchmarks import ROOT
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import passages, tokenizer_of
from benchmarks.peers.engines import Job
from benchmarks.peers.entrants import Entrant

PASSAGES = 200
RECORDED = json.loads((ROOT / "tests/reference/transformers.json").read_text("utf-8"))["cases"]


def our_logprobs(name: str, precision: str, texts: list[list[int]]) -> tuple[list[float], int]:
    model = launcher.load(name, precision=precision)
    return [score.logprob for score in model.score((text[:1], text[1:]) for text in texts)], model.weight_bytes


def llama_logprobs(name: str, precision: str, texts: list[list[int]]) -> tuple[list[float], int]:
    entrant = Entrant("llama_cpp_scoring", name, precision)
    path = entrant.converted()
    with entrant.running(path) as ask:
        return ask(Job(texts, 0))["tokens"], Path(f"{path}.{precision}").stat().st_size


def largest_difference(name: str) -> float:
    cases = RECORDED[name]
    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": True}
    made = launcher.load(name).generate([case["prompt"] for case in cases], max_new_tokens=24, **greedy)
    pairs = (
        zip(each.prompt_logprobs + each.logprobs, case["logprobs"], strict=True)
        for each, case in zip(made, cases, strict=True)
    )
    return max(abs(ours - theirs) for pair in pairs for ours, theirs in pair)


def main() -> None:
    path = parser_with_text(__doc__).parse_args().text
    print("| Model | Weights | Size | Perplexity |\n" + "|---" * 4 + "|")
    for name in RECORDED:
        texts = [each.ids for each in tokenizer_of(name).encode_batch(passages(path)[:PASSAGES])]
        ways = {f"`{precision}`": (our_logprobs, precision) for precision in ("auto", "int8", "int4")}
        ways["llama.cpp Q4_0"] = llama_logprobs, "Q4_0"
        exact = None
        for label, (score, precision) in ways.items():
            logprobs, size = score(name, precision, texts)
            perplexity = math.exp(-sum(logprobs) / sum(len(text) - 1 for text in texts))
            exact = exact or perplexity
            print(
                f"| {name} | {label} | {size / 1e6:.0f} MB | {perplexity:.2f} ({perplexity / exact - 1:+.1%}) |",
                flush=True,
            )
    for name in RECORDED:
        print(f"{name}: largest difference from transformers {largest_difference(name):.1e}")
