"""Compiles the full-size programs for an NVIDIA card that is not here: their kernels, memory and time to compile.

It needs JAX's CUDA plugin, ptxas, and one of XLA's descriptions of a card, such as h100_sxm.txtpb.
"""

import argparse
import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import ml_dtypes

from benchmarks.common.absent import EVERY_OPTION, SAMPLED, batch_of
from benchmarks.common.random_models import plan_for, random_tensors, shape_of
from benchmarks.gpu.hlo import DecodeStep, executor_for_card
from launcher.devices.catalogue import named_hardware
from launcher.engine.model_runner import ModelRunner
from launcher.engine.scheduled_batch import PICK
from launcher.mesh.shapes import PAGE, Work, WorkShape

SERVER = WorkShape.holding(64, 2048, 2048)
STEPS = (("bfloat16", 1, 1023), ("bfloat16", 64, 255), ("bfloat16", 64, 1279), ("auto", 1, 1023), ("int8", 1, 1023))
WORKS = (
    ("gpt-j-6b", "bfloat16", Work(1, 2048)),
    ("gpt-j-6b", "auto", Work(64, 256)),
    ("gpt-j-6b", "int8", Work(64, 2048)),
    ("gpt-neo-2.7b", "int8", Work(1, 256)),
    ("gpt-neo-125m", "auto", Work(1, 2048, scoring=True)),
)


def report_steps(card: Path) -> None:
    print("| GPT-J-6B | Step | Kernels a layer | Read, over need | Largest new array | Waits for the host |")
    print("|---" * 6 + "|")
    for precision, sequences, position in STEPS:
        executor = executor_for_card(card, shape_of("gpt-j-6b"), precision)
        step = DecodeStep.of(executor, ModelRunner(executor, SERVER), sequences, position)
        figures = f"{step.kernels:g} | {step.read_bytes / step.needed_bytes:.2f} | {step.largest_write / 1e6:.1f} MB"
        waits = "yes" if step.waits_for_the_host else "no"
        print(f"| `{precision}` | {sequences} x {position + 1} | {figures} | {waits} |", flush=True)


def report_memory(card: Path) -> None:
    print("| Model | Batch and context | XLA's buffers | Estimate | Error | Compiling |\n" + "|---" * 6 + "|")
    for name, precision, work in WORKS:
        spec = shape_of(name)
        plan = plan_for(spec, random_tensors(spec, ml_dtypes.bfloat16), precision, named_hardware("h100")[0], work)
        shape = plan.shape_for(work)
        executor = executor_for_card(card, spec, precision)
        runner = ModelRunner(executor, shape)
        length = min(work.longest, shape.prefill_rows)
        prompt = range(work.longest - length, work.longest)
        prefill = batch_of(spec, [prompt] * (shape.prefill_rows // length), SAMPLED._replace(logprobs=work.scoring))
        if work.scoring:
            prefill.entries[0].next_tokens[:] = [0] * (length - 1) + [PICK]
        runner.execute(prefill)
        runner.execute(batch_of(spec, [prompt[-1:]] * work.sequences))

        held = sum(leaf.nbytes for leaf in jax.tree.leaves([executor.weights, executor.empty_cache(shape)]))
        sizes = [each.memory_analysis() for key, each in executor.programs.compiled.items() if key[0] != "cache"]
        new = [each.temp_size_in_bytes + each.output_size_in_bytes - each.alias_size_in_bytes for each in sizes]
        peak = held + max(new)
        estimate = plan.largest_need(work) - plan.runtime_bytes
        label = f"{name}, `{precision}` | {work.sequences} x {work.longest}{', scored' * work.scoring}"
        figures = f"{peak / 1e6:,.0f} MB | {estimate / 1e6:,.0f} MB | {estimate / peak - 1:+.1%}"
        print(f"| {label} | {figures} | {sum(executor.programs.seconds.values()):.0f} s |", flush=True)


def report_ladder(card: Path) -> None:
    """Every size of step that a server for 64 sequences can meet."""
    spec = shape_of("gpt-j-6b")
    executor = executor_for_card(card, spec, "bfloat16")
    runner = ModelRunner(executor, SERVER)
    for sequences in (1, 8, 64):
        for stop in range(PAGE, spec.context + 1, PAGE):
            runner.execute(batch_of(spec, [range(stop - 1, stop)] * sequences))
        runner.execute(batch_of(spec, [range(1)] * sequences, EVERY_OPTION))
    for stop in (128, 512, 2048):
        for rows in (64, 256, 512, 1024, 2048):
            length = min(rows, stop)
            runner.execute(batch_of(spec, [range(stop - length, stop)] * (rows // length)))
    seconds = executor.programs.seconds
    sizes = sum(key[0] == "layers" for key in seconds)
    print(f"every size: {sizes} of them, in {len(seconds)} programs, take {sum(seconds.values()):.0f} s to compile")


def main() -> None:
    reports = {"steps": report_steps, "memory": report_memory, "ladder": report_ladder}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", type=Path, help="XLA's description of the card")
    parser.add_argument("--only", choices=reports)
    arguments = parser.parse_args()
    for name, report in reports.items():
        if arguments.only in (None, name):
            report(arguments.card)
            print()
