"""Times launch beside other engines in one run, and prints a Markdown table. docs/performance.md has the method."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median

from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import token_stream
from benchmarks.common.limits import Limits, prefill_flops
from benchmarks.common.random_models import shape_of
from benchmarks.peers.engines import Job
from benchmarks.peers.entrants import SAME_SHAPE, Entrant, wait_for_quiet
from benchmarks.peers.results import COLUMNS, DECODE, PREFILL, SAMPLED, Results
from launcher.cli.workloads import Workload
from launcher.devices.cpu import cpu_devices, instruction_set, usable_cores
from launcher.model.kernels.cpu.llvm import HOST_CPU_FEATURES

PEER_NAMES = ("transformers", "ctranslate2", "openvino", "llama_cpp")
LACKING = {("transformers", "int8"), ("ctranslate2", "bfloat16")}  # on a CPU
SHORT_WARM_UP = 4  # new tokens


def field_for(model: str, precision: str, peers: Sequence[str], peers_speculate: bool) -> list[Entrant]:
    """The table's rows: ours, and then those of each peer that has this precision."""
    ours = [precision, "int4"] if precision == "int8" else [precision]
    field = [Entrant("launch", model, own, speculates) for own in ours for speculates in (False, True)]
    for engine in peers:
        if (engine, precision) in LACKING:
            continue
        runs = SAME_SHAPE.get(model, model) if engine in ("ctranslate2", "llama_cpp") else model
        field.append(Entrant(engine, runs, precision))
        if peers_speculate and engine != "ctranslate2":
            field.append(Entrant(engine, runs, precision, speculates=True))
    return field


def takes_part(entrant: Entrant, work: Workload) -> bool:
    """Whether it runs this workload. Nobody speculates in a full batch, and the peers gain little in sampled text."""
    return not entrant.speculates or work == DECODE or (work == SAMPLED and entrant.is_ours)


def job_for(work: Workload, tokens: Iterator[int]) -> Job:
    prompts = [list(islice(tokens, work.prompt_tokens)) for _ in range(work.prompts)]
    return Job(prompts, work.new_tokens, work == SAMPLED)


def time_rounds(
    results: Results, works: list[Workload], tokens: Iterator[int], limits: Limits, rounds: int, is_quick: bool
) -> list[float]:
    """Adds the rounds' times to the results, and returns the bandwidth at each round."""
    running = [entrant for entrant in results.field if any(takes_part(entrant, work) for work in works)]
    for entrant in running:
        if not entrant.speculates:
            entrant.prepare()
    bandwidths = []
    with contextlib.ExitStack() as stack:
        asks = {entrant: stack.enter_context(entrant.running(entrant.converted())) for entrant in running}
        for work in works:
            job = job_for(work, tokens)
            short = Job(job.prompts, min(job.count, SHORT_WARM_UP), job.sampled)
            for entrant in (entrant for entrant in running if takes_part(entrant, work)):
                # Our programs are compiled for a job's length. transformers is slow, and soon warm.
                is_short = entrant.engine == "transformers" or (is_quick and not entrant.is_ours)
                asks[entrant](short if is_short else job)
        for round_number in range(1, rounds + 1):  # engines take turns, since a shared machine's bandwidth drifts
            print(f"round {round_number} of {rounds}", file=sys.stderr)
            wait_for_quiet()
            bandwidths.append(limits.bandwidth())
            for work in works:
                job = job_for(work, tokens)
                for entrant in (entrant for entrant in running if takes_part(entrant, work)):
                    wait_for_quiet()
                    response = asks[entrant](job)
                    assert [len(each) for each in response["tokens"]] == [work.new_tokens] * work.prompts, entrant
                    results.add(entrant, work, response["seconds"], response["tokens"])
    return bandwidths


def fresh_run(entrant: Entrant, jobs: list[Job]) -> tuple[float, int]:
    """The seconds from a new process's start to the end of these jobs, and its peak memory."""
    path = entrant.converted()
    started = time.perf_counter()
    with entrant.running(path) as ask:
        responses = [ask(job) for job in jobs]
        return time.perf_counter() - started, responses[-1]["peak_bytes"]


def measure_starts(results: Results, works: list[Workload], tokens: Iterator[int], starts: int) -> None:
    """Measures new processes. They come after the rounds, so nothing is left to calibrate or to compile."""
    first_token = Job([list(islice(tokens, 32))], 1)
    for entrant in results.field:
        if not entrant.speculates:
            runs = [fresh_run(entrant, [first_token]) for _ in range(starts)]
            results.start_seconds[entrant] = median(seconds for seconds, _ in runs)
            results.peak_bytes[entrant] = median(peak for _, peak in runs)
        elif entrant.is_ours:
            jobs = [job_for(work, tokens) for work in works if takes_part(entrant, work)]
            if jobs:
                _, results.peak_bytes[entrant] = fresh_run(entrant, jobs)


def parse_arguments() -> argparse.Namespace:
    parser = parser_with_text(__doc__)
    workloads = [work.name for work in COLUMNS]
    parser.add_argument(
        "--model", default="gpt-neo-125m", choices=["gpt-neo-125m", "gpt2", "gpt2-medium", "pythia-70m"]
    )
    parser.add_argument("--peers", nargs="+", default=PEER_NAMES, choices=PEER_NAMES, help="default: all")
    parser.add_argument(
        "--precision", default="float32", choices=["float32", "bfloat16", "int8"], help="int8 also times our int4"
    )
    parser.add_argument("--workloads", nargs="+", default=workloads, choices=workloads, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--starts", type=int, help="how often each start is timed (default: 3). 0 leaves them out")
    parser.add_argument(
        "--quick", action="store_true", help="no speculating peers, a short warm-up for the peers, and one start"
    )
    arguments = parser.parse_args()
    if arguments.starts is None:
        arguments.starts = 1 if arguments.quick else 3
    return arguments


def main() -> None:
    arguments = parse_arguments()
    tokens = token_stream(arguments.text, arguments.model, from_end=True)
    works = [work for work in COLUMNS if work.name in arguments.workloads]
    limits = Limits()
    results = Results(field_for(arguments.model, arguments.precision, arguments.peers, not arguments.quick))
    bandwidths = time_rounds(results, works, tokens, limits, arguments.rounds, arguments.quick)
    flops = limits.flops()
    if arguments.starts:
        measure_starts(results, works, tokens, arguments.starts)

    print(f"{arguments.model}, {arguments.precision}, on {cpu_devices()[0].kind}, {usable_cores()} cores, ", end="")
    spread = f"{min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f}"
    print(f"{instruction_set()}: {median(bandwidths) / 1e9:.0f} GB/s ({spread}), {flops / 1e9:.0f} GFLOP/s\n")
    prefill_seconds = prefill_flops(shape_of(arguments.model), PREFILL.prompt_tokens) / flops
    print(results.table(prefill_limit=PREFILL.counted_tokens / prefill_seconds))
    if sentence := results.memory_beside("openvino"):
        print(f"\n{sentence}")
    has_bfloat16 = {"+avx512bf16", "+amx-bf16", "+bf16"} & set(HOST_CPU_FEATURES.split(","))
    if arguments.precision == "bfloat16" and not has_bfloat16:
        print("\nThis processor has no bfloat16 products, so the peers emulate them or fall back to float32.")
