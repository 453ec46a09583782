"""Times launch beside other engines in one run, and prints a Markdown table. docs/performance.md has the method."""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, median

from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import token_stream
from benchmarks.common.limits import Limits
from benchmarks.peers.engines import Job
from benchmarks.peers.entrants import SAME_SHAPE, Entrant
from launcher.cli.workloads import WORKLOADS, Workload
from launcher.devices.cpu import cpu_devices, instruction_set, usable_cores

DECODE, BATCH, PREFILL = WORKLOADS
SAMPLED = replace(DECODE, name="sampled")
COLUMNS = DECODE, SAMPLED, BATCH, PREFILL
PEER_NAMES = ("transformers", "ctranslate2", "openvino", "llama_cpp")


def field_for(model: str, precision: str, peers: Sequence[str] = PEER_NAMES) -> list[Entrant]:
    stand_in = SAME_SHAPE.get(model, model)
    runs = {"launch": model, "transformers": model, "ctranslate2": stand_in, "openvino": model, "llama_cpp": stand_in}
    return [
        Entrant(engine, runs[engine], precision, speculates)
        for engine in ("launch", *peers)
        for speculates in (False, True)
        if (engine, speculates) != ("ctranslate2", True) and (engine, precision) != ("transformers", "int8")
    ]


def takes_part(entrant: Entrant, work: Workload) -> bool:
    """Whether it runs this workload. Nobody speculates in a full batch, and the peers gain little in sampled text."""
    return not entrant.speculates or work == DECODE or (work == SAMPLED and entrant.engine == "launch")


def start_cells(entrant: Entrant, prompt: list[int]) -> list[str]:
    path = entrant.converted()
    starts = []
    for _ in range(3):
        started = time.perf_counter()
        with entrant.running(path) as ask:
            peak = ask(Job([prompt], 1))["peak_bytes"]
            starts.append((time.perf_counter() - started, peak))
    seconds, peak = map(median, zip(*starts, strict=True))
    return [f"{seconds:.1f} s", f"{peak / 1e6:.0f} MB"]


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument(
        "--model", default="gpt-neo-125m", choices=["gpt-neo-125m", "gpt2", "gpt2-medium", "pythia-70m"]
    )
    parser.add_argument("--peers", nargs="+", default=PEER_NAMES, choices=PEER_NAMES, help="default: all")
    parser.add_argument("--precision", default="float32", choices=["float32", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    tokens = token_stream(arguments.text, arguments.model)
    limits = Limits()
    field = field_for(arguments.model, arguments.precision, arguments.peers)
    seconds: dict[tuple[Entrant, Workload], list[float]] = defaultdict(list)
    bandwidths = []
    agreeing = defaultdict(list)
    with contextlib.ExitStack() as stack:
        asks = {entrant: stack.enter_context(entrant.running(entrant.converted())) for entrant in field}
        # Engines take turns, since a shared machine's bandwidth drifts. Round 0 warms them up.
        for round_number in range(arguments.rounds + 1):
            for work in COLUMNS:
                prompts = [list(islice(tokens, work.prompt_tokens)) for _ in range(work.prompts)]
                ours = None
                bandwidths.append(limits.bandwidth())
                for entrant in (entrant for entrant in field if takes_part(entrant, work)):
                    time.sleep(0.2)  # until the last engine's threads stop spinning
                    if not round_number and entrant.engine == "transformers":  # slow, and soon warm
                        asks[entrant](Job(prompts, 2, work == SAMPLED))
                        continue
                    response = asks[entrant](Job(prompts, work.new_tokens, work == SAMPLED))
                    assert [len(each) for each in response["tokens"]] == [work.new_tokens] * work.prompts, entrant
                    ours = ours or response["tokens"]
                    if work != SAMPLED:
                        agreeing[entrant] += [
                            own == theirs for own, theirs in zip(ours, response["tokens"], strict=True)
                        ]
                    if round_number:
                        seconds[entrant, work].append(response["seconds"])
            print(f"round {round_number} of {arguments.rounds}", file=sys.stderr)

    # The median passes over the machine's stalls. Speculation's gain differs by prompt, so there every one counts.
    rates = {
        (entrant, work): work.counted_tokens / (fmean if entrant.speculates else median)(times)
        for (entrant, work), times in seconds.items()
    }
    print(f"{arguments.model}, {arguments.precision}, on {cpu_devices()[0].kind}, {usable_cores()} cores, ", end="")
    spread = f"{min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f}"
    print(f"{instruction_set()}: {median(bandwidths) / 1e9:.0f} GB/s ({spread}), {limits.flops() / 1e9:.0f} GFLOP/s\n")
    print("| Engine | Decode | Sampled | Batch | Prefill | Start | Peak memory | Same tokens |\n" + "|---" * 8 + "|")
    for entrant in field:
        cells = [f"{rates[entrant, work]:.0f}" if takes_part(entrant, work) else "" for work in COLUMNS]
        cells += ["", ""] if entrant.speculates else start_cells(entrant, list(islice(tokens, 32)))
        is_same = entrant.model == arguments.model
        cells += [f"{sum(agreeing[entrant])} of {len(agreeing[entrant])}" if is_same else ""]
        print(f"| {entrant.label}{'' if is_same else f' ({entrant.model})'} | {' | '.join(cells)} |")
    for label, entrants in (("", field), (", nobody speculating", [each for each in field if not each.speculates])):
        leads = []
        for work in COLUMNS:
            ours, theirs = (
                [each for each in entrants if takes_part(each, work) and (each.engine == "launch") == is_ours]
                for is_ours in (True, False)
            )
            leads.append(f"**{rates[ours[-1], work] / max(rates[peer, work] for peer in theirs):.2f}x**")
        print(f"| **launch over the best peer{label}** | {' | '.join(leads)} | | | |")
