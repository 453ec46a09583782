"""How far we are from transformers' recorded numbers, and what int8 costs on the first passages of a text file."""

import json
import math
import sys
from itertools import islice
from pathlib import Path

import launcher

PASSAGES = 200
RECORDED = json.loads((Path(__file__).parent.parent / "tests/reference/transformers.json").read_text("utf-8"))["cases"]


def perplexity(name: str, precision: str, texts: list[str]) -> float:
    scored = launcher.load(name, precision=precision).generate(texts, max_new_tokens=0, logprobs=True)
    logprobs = [value for each in scored for value in each.prompt_logprobs]
    return math.exp(-sum(logprobs) / len(logprobs))


def largest_difference(name: str) -> float:
    cases, greedy = RECORDED[name], {"temperature": 0, "ignore_eos": True, "logprobs": True}
    made = launcher.load(name).generate([case["prompt"] for case in cases], max_new_tokens=24, **greedy)
    pairs = (
        zip(each.prompt_logprobs + each.logprobs, case["logprobs"], strict=True)
        for each, case in zip(made, cases, strict=True)
    )
    return max(abs(ours - theirs) for pair in pairs for ours, theirs in pair)


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as file:
        passages = [json.loads(line)["text"] for line in islice(file, PASSAGES)]
    print(
        "| Model | Largest difference from transformers | Perplexity, `auto` | Perplexity, `int8` |\n"
        + "|---" * 4
        + "|"
    )
    for model in RECORDED:
        exact, rounded = (perplexity(model, precision, passages) for precision in ("auto", "int8"))
        print(
            f"| {model} | {largest_difference(model):.1e} | {exact:.2f} | {rounded:.2f} ({rounded / exact - 1:+.1%}) |"
        )
