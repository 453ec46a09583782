"""Times launch beside other engines in one run, and prints a Markdown table. docs/performance.md has the method."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from limits import Limits

from launcher.checkpoints.source import find_source
from launcher.checks.preflight import Preflight
from launcher.devices.cpu import cpu_devices, instruction_set, usable_cores
from launcher.options import ModelOptions, RunOptions
from launcher.workloads import WORKLOADS, Workload

HERE = Path(__file__).resolve().parent
PEERS = HERE / ".peers"
SAME_SHAPE = {"gpt-neo-125m": "gpt2"}  # for engines that cannot run GPT-Neo
QUIET = {**os.environ, "CI": "true", "HF_HUB_OFFLINE": "1"}  # CI turns OpenVINO's telemetry off


@dataclass(frozen=True)
class Entrant:
    label: str
    model: str
    command: list[Any]

    @contextlib.contextmanager
    def running(self) -> Iterator[subprocess.Popen[str]]:
        with (
            (PEERS / "log").open("a") as log,
            subprocess.Popen(self.command, stdin=-1, stdout=-1, stderr=log, text=True, env=QUIET) as process,
        ):
            yield process


def ask(process: Any, prompts: list[list[int]], count: int) -> dict[str, Any]:
    print(json.dumps([prompts, count]), file=process.stdin, flush=True)
    answer = json.loads(process.stdout.readline() or sys.exit(f"{process.args[2]} failed: see {PEERS / 'log'}"))
    assert [len(tokens) for tokens in answer["tokens"]] == [count] * len(prompts), process.args
    return answer


def folder_of(model: str) -> Path:
    source = find_source(ModelOptions(model))
    return next(iter(source.checkpoint.tensors.values())).file.parent


def converted(name: str, *command: Any) -> Path:
    """Runs a converter once. Its last argument is the output."""
    if not (path := PEERS / name).exists():
        subprocess.run([*command, draft := path.with_name(f"draft-{name}")], env=QUIET, stdout=sys.stderr, check=True)
        draft.rename(path)
    return path


def entrants(model: str) -> list[Entrant]:
    python, stand_in = PEERS / "run/bin/python", SAME_SHAPE.get(model, model)
    to_openvino = PEERS / "export/bin/optimum-cli", "export", "openvino", "--task", "text-generation-with-past"
    to_ctranslate2 = PEERS / "run/bin/ct2-transformers-converter", "--force", "--model", folder_of(stand_in)
    to_gguf = sys.executable, "-m", "launcher", "convert", "--config", stand_in, "--to", "gguf"
    openvino = converted(f"{model}.ov", *to_openvino, "--weight-format", "fp32", "--model", folder_of(model))
    ctranslate2 = converted(f"{stand_in}.ct2", *to_ctranslate2, "--output_dir")
    gguf = converted(f"{stand_in}.gguf", *to_gguf, "--output")
    return [
        Entrant(label, runs, [interpreter, HERE / "engines.py", engine, path, str(usable_cores())])
        for label, runs, interpreter, engine, path in [
            ("launch", model, sys.executable, "launch", model),
            ("transformers", model, python, "transformers", folder_of(model)),
            ("CTranslate2", stand_in, python, "ctranslate2", ctranslate2),
            ("OpenVINO GenAI", model, python, "openvino", openvino),
            ("llama.cpp", stand_in, python, "llama_cpp", gguf),
        ]
    ]


def time_start(entrant: Entrant, prompt: list[int]) -> tuple[float, int]:
    started = time.perf_counter()
    with entrant.running() as process:
        peak = ask(process, [prompt], 1)["peak_bytes"]
        return time.perf_counter() - started, peak


def ceiling(preflight: Preflight, work: Workload, bandwidth: float, flops: float) -> float:
    """Tokens a second if each step took only the longer of reading the weights and multiplying by them."""
    spec, weight_bytes = preflight.spec, preflight.plan().demand.footprint.weights(1)
    layers, head = spec.layers * spec.width * (4 * spec.width + 2 * spec.mlp_width), spec.width * spec.vocab_size
    first = max(weight_bytes / bandwidth, 2 * work.prompts * (work.prompt_tokens * layers + head) / flops)
    later = max(weight_bytes / bandwidth, 2 * work.prompts * (layers + head) / flops)
    return work.counted_tokens / (first + (work.new_tokens - 1) * later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help='JSON lines with a "text" each, such as LAMBADA\'s test set')
    parser.add_argument("--model", default="gpt-neo-125m", choices=["gpt-neo-125m", "gpt2", "gpt2-medium"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    preflight = Preflight(ModelOptions(arguments.model), RunOptions(devices="cpu"))
    tokenizer = preflight.vocabulary.require_tokenizer("the benchmark")
    lines = arguments.text.read_text("utf-8").splitlines()
    tokens = (token for line in lines for token in tokenizer.encode(json.loads(line)["text"]).ids)
    field, limits = entrants(arguments.model), Limits()
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    bandwidths, agreeing = [], defaultdict(list)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(entrant.running()) for entrant in field]
        # Engines take turns, since a shared machine's bandwidth drifts. Round 0 warms them up.
        for round_number in range(arguments.rounds + 1):
            for work in WORKLOADS:
                prompts, ours = [list(islice(tokens, work.prompt_tokens)) for _ in range(work.prompts)], None
                bandwidths.append(limits.bandwidth())
                for entrant, process in zip(field, processes, strict=True):
                    time.sleep(0.3)  # until the last engine's threads stop spinning
                    answer = ask(process, prompts, work.new_tokens)
                    ours = ours or answer["tokens"]
                    agreeing[entrant.label] += map(list.__eq__, ours, answer["tokens"])
                    rates[entrant.label, work.name] += [work.counted_tokens / answer["seconds"]] * bool(round_number)
            print(f"round {round_number} of {arguments.rounds}", file=sys.stderr)

    bandwidth, flops = median(bandwidths), limits.flops()
    print(f"{arguments.model} on {cpu_devices()[0].kind}, {usable_cores()} cores, {instruction_set()}: ", end="")
    spread = f"{min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f}"
    print(f"{bandwidth / 1e9:.0f} GB/s ({spread}), {flops / 1e9:.0f} GFLOP/s\n")
    print(
        "| Engine | Decode | Batch | Prefill | Start to first token | Peak memory | Same tokens |\n" + "|---" * 7 + "|"
    )
    for entrant in field:
        starts = [time_start(entrant, list(islice(tokens, 32))) for _ in range(4)][1:]
        seconds, peak = map(median, zip(*starts, strict=True))
        is_same = entrant.model == arguments.model
        cells = [f"{median(rates[entrant.label, work.name]):.0f}" for work in WORKLOADS]
        cells += [f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB"]
        cells += [f"{sum(agreeing[entrant.label])} of {len(agreeing[entrant.label])}" if is_same else ""]
        print(f"| {entrant.label}{'' if is_same else f' ({entrant.model})'} | {' | '.join(cells)} |")
    ours = {work: median(rates["launch", work.name]) for work in WORKLOADS}
    best = {work: max(median(rates[peer.label, work.name]) for peer in field[1:]) for work in WORKLOADS}
    leads = (f"**{ours[work] / best[work]:.2f}x**" for work in ours)
    print(f"| **launch over the best peer** | {' | '.join(leads)} | | | |")
    shares = (f"{ours[work] / ceiling(preflight, work, bandwidth, flops):.0%}" for work in ours)
    print(f"| launch's share of the machine's limit | {' | '.join(shares)} | | | |")


if __name__ == "__main__":
    main()
