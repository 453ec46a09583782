"""`launch bench`."""

import json
import random
import statistics
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from launcher.cli import options as shared
from launcher.cli.console import progress, reserve_standard_output
from launcher.cli.workloads import WORKLOADS, Workload
from launcher.errors import InputError
from launcher.options import ModelOptions, RunOptions

if TYPE_CHECKING:
    from launcher.engine.model import Model

_MOST_RUNS = 5
_ENOUGH_SECONDS = 5.0
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "samples": 1, "stop": (), "ignore_eos": True}  # for any model


def bench(
    config: shared.Config,
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    precision: shared.Precision = "auto",
    devices: shared.Devices = "auto",
    mesh: shared.Mesh = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    as_json: Annotated[bool, shared.output_option("--json", help="Print one JSON object for each workload.")] = False,
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Measure a model's speed on this machine, or on several hosts."""
    from launcher.engine.startup import start_model
    from launcher.preflight.admission import check_devices
    from launcher.preflight.stages import Preflight
    from launcher.runtime.process_group import ProcessGroup

    preflight = Preflight(
        ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
        RunOptions(precision, devices, mesh, batch, context, 0, coordinator, processes, process_id),
    )
    group = ProcessGroup.of(preflight.run)
    if group.cluster:
        reserve_standard_output()
    check_devices(preflight)
    if preflight.context < 2:
        raise InputError("--context 1 has no room for a prompt and a new token. Use 2 or more.")
    model = start_model(preflight, progress=progress, options={"max_new_tokens": 0, **_GREEDY})
    if group.is_first and not as_json:
        print(f"{'work':<8} {'prompts':>7} {'in':>5} {'out':>5} {'tokens/s':>9}")
    for standard in WORKLOADS:
        work = replace(standard, prompts=batch) if batch and standard.name == "batch" else standard
        work = work.within(preflight.context - preflight.vocabulary.virtual_tokens)
        rate = work.counted_tokens / _median_seconds(model, work)
        if group.is_first:
            print(_row(work, rate, as_json), flush=True)


def _row(work: Workload, rate: float, as_json: bool) -> str:
    if as_json:
        return json.dumps({**asdict(work), "tokens_per_second": round(rate, 1)})
    return f"{work.name:<8} {work.prompts:>7} {work.prompt_tokens:>5} {work.new_tokens:>5} {rate:>9.1f}"


def _median_seconds(model: "Model", work: Workload) -> float:
    """The workload's median time: greedy, on fresh random tokens each time, with compiling left out."""
    tokens = range(model.vocabulary.real_size)
    chance = random.Random(work.name)  # every process of a run must draw the same prompts
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        prompts = [chance.choices(tokens, k=work.prompt_tokens) for _ in range(work.prompts)]
        started = model.executor.programs.clock()
        model.generate(prompts, max_new_tokens=work.new_tokens, **_GREEDY)
        seconds = model.executor.programs.clock() - started
        times.append(model.group.broadcast(seconds))  # by one clock, so that all stop after the same run
    return statistics.median(times)
