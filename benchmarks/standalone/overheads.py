"""What sampling and streaming cost beside greedy decoding, and how long the very first run takes."""

import os
import tempfile
import time
from itertools import islice

import numpy as np

import launcher
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import token_stream
from benchmarks.common.measured import launch

MODEL = "gpt-neo-125m"
ROUNDS = 15


def main() -> None:
    text = parser_with_text(__doc__).parse_args().text
    model = launcher.load(MODEL, devices="cpu")
    tokens = token_stream(text, MODEL)
    plain = {"max_new_tokens": 64, "ignore_eos": True, "no_speculation": True}
    ways = {
        "greedy": lambda prompt: model.generate([prompt], temperature=0, **plain),
        "Sampling with top-p": lambda prompt: model.generate([prompt], temperature=0.9, top_p=0.9, **plain),
        "Streaming": lambda prompt: list(model.stream(prompt, temperature=0, **plain)),
    }
    seconds = {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, way in ways.items():
            prompt = list(islice(tokens, 32))
            started = time.perf_counter()
            way(prompt)
            seconds[name].append(time.perf_counter() - started)
    greedy = seconds.pop("greedy")
    for name, own in seconds.items():
        ratios = np.divide(own[1:], greedy[1:])
        print(f"{name}: {np.median(ratios) - 1:+.1%}")

    with tempfile.TemporaryDirectory() as empty:
        os.environ["LAUNCH_CACHE_DIR"] = empty
        for label in ("First", "Second"):
            run = launch("predict", "--config", MODEL, "--devices", "cpu", "--max-new-tokens", 1, "The keeper said")
            print(f"{label} run, to its first token and exit: {run.seconds:.1f} s")
