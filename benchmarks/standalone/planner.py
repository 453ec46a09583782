"""The planner's memory estimate beside the measured peak, and its own speed on the configs given as arguments."""

import argparse
import time

from benchmarks.common.measured import launch, prompt_lines
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.planning import Planning
from launcher.preflight.stages import Preflight


def facts(config: str, **options: object) -> dict:
    return Planning(Preflight(ModelOptions(config), RunOptions(**options), weights_optional=True)).facts()


def compare_memory(model: str, batch: int, context: int) -> None:
    # One prompt fills the context, which sizes the cache of them all.
    prompts = [[464] * (context - 4), *[[464, 3290]] * (batch - 1)]
    lines = prompt_lines(prompts)
    options = ("--config", model, "--devices", "cpu", "--batch", batch, "--context", context)
    peak = [launch("predict", *options, "--prompts", "-", stdin=lines).peak_bytes for _ in range(2)][-1]
    estimate = facts(model, devices="cpu", batch=batch, context=context)["bytes_per_device"]
    sizes = f"{estimate / 1e6:.0f} MB | {peak / 1e6:.0f} MB"
    print(f"| {model} | {batch} x {context} | {sizes} | {estimate / peak - 1:+.1%} |")


def seconds_to_plan(config: str, count: int) -> float:
    started = time.perf_counter()
    facts(config, devices=f"a100:{count}")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*")
    configs = parser.parse_args().configs
    print("| Model | Batch and context | Estimate | Measured peak | Error |\n" + "|---" * 5 + "|")
    for model in ("gpt-neo-125m", "gpt2-medium"):
        for batch, context in ((1, 128), (1, 1024), (32, 512)):
            compare_memory(model, batch, context)
    times = [seconds_to_plan(config, count) for config in configs for count in (*range(1, 17), 256)]
    if times:
        print(f"\nThe slowest of {len(times)} plans took {1000 * max(times):.0f} ms.")
