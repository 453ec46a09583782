"""LAMBADA through `Model.score`, and through lm-evaluation-harness on its own back end and on our server."""

import json
import math
import subprocess
import sys

import launcher
from benchmarks import ROOT
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import folder_of, passages
from benchmarks.peers.entrants import PEER_PYTHON, QUIET
from benchmarks.peers.plain_scoring import transformers_scores
from tests.lambada import as_pair
from tests.serving import serving


def harness(kind: str, settings: dict[str, object], pairs: list[tuple[str, str]]) -> tuple[float, list]:
    job = json.dumps([kind, settings, pairs])
    result = subprocess.run(
        [PEER_PYTHON, ROOT / "benchmarks/peers/harness.py"],
        input=job,
        capture_output=True,
        text=True,
        env=QUIET,
        check=False,
    )
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def report(label: str, seconds: float, scores: list) -> None:
    logprobs, greedy = zip(*scores, strict=True)
    figures = f"{math.exp(-sum(logprobs) / len(scores)):.3f} | {sum(greedy) / len(scores):.2%}"
    print(f"| {label} | {len(scores)} | {figures} | {len(scores) / seconds:.1f} |", flush=True)


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--model", default="gpt-neo-125m")
    parser.add_argument("--compared", type=int, default=320, help="passages that the harness also scores")
    parser.add_argument("--precision", default="auto", help="any other is scored by `Model.score` alone")
    parser.add_argument("--passages", type=int, help="score only the first so many")
    parser.add_argument("--plain", action="store_true", help="compare every passage with transformers, not the harness")
    arguments = parser.parse_args()
    pairs = [as_pair(passage) for passage in passages(arguments.text)[: arguments.passages]]
    model = launcher.load(arguments.model, devices="cpu", precision=arguments.precision)
    compared = pairs[: arguments.compared]
    folder = str(folder_of(arguments.model))

    def ours(pairs: list[tuple[str, str]]) -> tuple[float, list]:
        started = model.executor.programs.clock()
        scores = [(score.logprob, score.greedy) for score in model.score(pairs)]
        return model.executor.programs.clock() - started, scores

    print("| Scored by | Passages | Perplexity | Accuracy | Passages/s |\n" + "|---" * 5 + "|")
    report(f"`Model.score`, `{arguments.precision}`", *ours(pairs))
    if arguments.precision != "auto":
        return
    if arguments.plain:
        seconds, exact, rounded = transformers_scores(folder, pairs)
        report("transformers, float32", seconds, exact)
        report("The same, with its logits rounded to float16", seconds, rounded)
        return
    report("`Model.score`", *ours(compared))
    for size in (1, 16):
        own = {"pretrained": folder, "device": "cpu", "dtype": "float32", "batch_size": size}
        report(f"The harness on transformers, {size} at a time", *harness("hf", own, compared))
    with serving(arguments.model, "--devices", "cpu") as server:
        remote = {"model": folder, "base_url": f"{server.url}/v1/completions", "batch_size": 16}
        remote["tokenizer_backend"] = "huggingface"  # or it would tokenize over HTTP, within the timed part
        harness("local-completions", remote, pairs[-16:])  # compiles
        report("The harness on `launch serve`", *harness("local-completions", remote, compared))
