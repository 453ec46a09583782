"""What sampling and streaming cost beside greedy decoding, and how long the very first run takes."""

import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

from entrants import token_stream
from measured import launch

import launcher

MODEL, ROUNDS = "gpt-neo-125m", 15


def main(text: Path) -> None:
    model, tokens = launcher.load(MODEL, devices="cpu"), token_stream(text, MODEL)
    plain = {"max_new_tokens": 64, "ignore_eos": True, "no_speculation": True}
    ways = {
        "greedy": lambda prompt: model.generate([prompt], temperature=0, **plain),
        "Sampling with top-p": lambda prompt: model.generate([prompt], temperature=0.9, top_p=0.9, **plain),
        "Streaming": lambda prompt: list(model.stream(prompt, temperature=0, **plain)),
    }
    seconds = {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, way in ways.items():
            prompt, started = list(islice(tokens, 32)), time.perf_counter()
            way(prompt)
            seconds[name].append(time.perf_counter() - started)
    greedy = seconds.pop("greedy")
    for name, own in seconds.items():
        print(f"{name}: {median(map(float.__truediv__, own[1:], greedy[1:])) - 1:+.1%}")

    with tempfile.TemporaryDirectory() as empty:
        os.environ["LAUNCH_CACHE_DIR"] = empty
        for label in ("First", "Second"):
            run = launch("predict", "--config", MODEL, "--devices", "cpu", "--max-new-tokens", 1, "The keeper said")
            print(f"{label} run, to its first token and exit: {run.seconds:.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
