"""LAMBADA through `Model.score`, and through lm-evaluation-harness on its own back end and on our server."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from entrants import HERE, PEER_PYTHON, QUIET, folder_of, passages

import launcher

sys.path.append(str(HERE.parent))

from tests.lambada import as_pair
from tests.serving import serving


def harness(kind: str, settings: dict[str, object], pairs: list[tuple[str, str]]) -> tuple[float, list]:
    job = json.dumps([kind, settings, pairs])
    result = subprocess.run(
        [PEER_PYTHON, HERE / "harness.py"], input=job, capture_output=True, text=True, env=QUIET, check=False
    )
    return json.loads(result.stdout.splitlines()[-1] if result.returncode == 0 else sys.exit(result.stderr))


def report(label: str, seconds: float, scores: list) -> None:
    logprobs, greedy = zip(*scores, strict=True)
    figures = f"{math.exp(-sum(logprobs) / len(scores)):.3f} | {sum(greedy) / len(scores):.2%}"
    print(f"| {label} | {len(scores)} | {figures} | {len(scores) / seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="gpt-neo-125m")
    parser.add_argument("--compared", type=int, default=320, help="passages that the harness also scores")
    parser.add_argument("--precision", default="auto", help="any other is scored by `Model.score` alone")
    arguments = parser.parse_args()
    pairs, model = (
        list(map(as_pair, passages(arguments.text))),
        launcher.load(arguments.model, devices="cpu", precision=arguments.precision),
    )
    compared, folder = pairs[: arguments.compared], str(folder_of(arguments.model))

    def ours(pairs: list[tuple[str, str]]) -> tuple[float, list]:
        started = model.executor.clock()
        scores = [(score.logprob, score.greedy) for score in model.score(pairs)]
        return model.executor.clock() - started, scores

    print("| Scored by | Passages | Perplexity | Accuracy | Passages/s |\n" + "|---" * 5 + "|")
    report(f"`Model.score`, `{arguments.precision}`", *ours(pairs))
    if arguments.precision != "auto":
        return
    report("`Model.score`", *ours(compared))
    for size in (1, 16):
        own = {"pretrained": folder, "device": "cpu", "dtype": "float32", "batch_size": size}
        report(f"The harness on transformers, {size} at a time", *harness("hf", own, compared))
    with serving(arguments.model, "--devices", "cpu") as server:
        remote = {"model": folder, "base_url": f"{server.url}/v1/completions", "batch_size": 16}
        harness("local-completions", remote, pairs[-16:])  # compiles
        report("The harness on `launch serve`", *harness("local-completions", remote, compared))


if __name__ == "__main__":
    main()
