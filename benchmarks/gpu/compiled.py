"""Compiles the full-size programs for an NVIDIA card that is not here, and sets their memory beside the estimate.

It needs JAX's CUDA plugin, ptxas, and one of XLA's descriptions of a card, such as h100_sxm.txtpb.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "LAUNCH_KERNELS": "jax"}

import jax
import ml_dtypes
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh

from benchmarks.common.random_models import loaded, plan_for, random_tensors, shape_of
from launcher.devices.catalogue import named_hardware
from launcher.devices.cpu import cpu_devices
from launcher.engine.executor import Executor
from launcher.engine.model import Model
from launcher.mesh.shapes import Work
from launcher.model.transformer import Transformer

CASES = (
    ("gpt-j-6b", "bfloat16", Work(1, 2048)),
    ("gpt-j-6b", "auto", Work(64, 256)),
    ("gpt-j-6b", "int8", Work(64, 2048)),
    ("gpt-neo-2.7b", "int8", Work(1, 256)),
    ("gpt-neo-125m", "auto", Work(1, 2048, scoring=True)),
)


class Unrun(Executor):
    """Compiles each program, and gives zeros for its results."""

    def _run(self, key, jitted, *arguments):
        if key not in self.compiled:
            shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
            started = time.perf_counter()
            self.compiled[key] = jitted().lower(*shapes).compile()
            self.compile_seconds += time.perf_counter() - started
        results = self.compiled[key].out_info
        return jax.tree.map(lambda result: np.broadcast_to(np.zeros((), result.dtype), result.shape), results)


def peak_bytes(program: jax.stages.Compiled) -> int:
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def report(name: str, precision: str, work: Work, card: object) -> None:
    spec = shape_of(name)
    pair = replace(spec, layers=2, windows=spec.windows[:2])  # the other layers have these two's shapes
    short = loaded(pair, random_tensors(pair, ml_dtypes.bfloat16), precision, cpu_devices()[0], Work(1, 1))
    weights = replace(short.executor.weights, layers=short.executor.weights.layers * (spec.layers // 2))
    mesh = Mesh([[card]], short.executor.mesh.axis_names)
    executor = Unrun(Transformer(spec, short.executor.kernels), weights, mesh, spec.vocab_size)
    plan = plan_for(spec, random_tensors(spec, ml_dtypes.bfloat16), precision, named_hardware("h100")[0], work)
    prompts = [[0] * (work.longest - 2)] * work.sequences
    Model(executor, plan, short.vocabulary, short.defaults, 0, short.group).generate(
        prompts, max_new_tokens=2, logprobs=work.scoring
    )

    compiled = {key[0]: program for key, program in executor.programs.compiled.items()}
    held = compiled["decode_steps"].memory_analysis().argument_size_in_bytes  # the weights and the cache
    choosing = compiled["sample"].memory_analysis().temp_size_in_bytes
    peak = max(held + choosing, *map(peak_bytes, compiled.values()))
    estimate = plan.largest_need(work) - plan.runtime_bytes
    sizes = " | ".join(f"{size / 1e6:,.0f} MB" for size in (peak, estimate))
    label = f"{name}, `{precision}` | {work.sequences} x {work.longest}{', scored' * work.scoring}"
    print(f"| {label} | {sizes} | {estimate / peak - 1:+.1%} | {executor.programs.compile_seconds:.0f} s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", type=Path, help="XLA's description of the card")
    description = parser.parse_args().card.read_text()
    topology = get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    print("| Model | Batch and context | XLA's buffers | Estimate | Error | Compiling |\n" + "|---" * 6 + "|")
    for case in CASES:
        report(*case, topology.devices[0])
