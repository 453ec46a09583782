"""How near the memory's bandwidth the large shapes decode, with random weights and no speculation."""

import argparse
import time
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.common.limits import Limits
from benchmarks.common.random_models import decode_bytes, loaded, random_tensors, shape_of
from launcher.devices.cpu import cpu_devices
from launcher.mesh.shapes import Work
from launcher.sampling_params import SamplingParams

ROUNDS = 9
TOKENS = 4
SHAPES = {"gpt-neo-1.3b": np.float32, "gpt-j-6b": ml_dtypes.bfloat16}  # the types that they were released in


def measure(model: Any, work: Work, length: int, limits: Limits) -> str:
    processor = model.input_processor(SamplingParams(max_new_tokens=64, temperature=0, no_speculation=True))
    sequence = model.new_sequence([1] * length, 0, processor)
    engine = model.engine(work)
    engine.scheduler.add(sequence)
    while sequence.new_tokens < 2:
        engine.step()
    rates = []
    bandwidths = []
    for _ in range(ROUNDS):  # in turns, since a shared machine's bandwidth drifts
        bandwidths.append(limits.bandwidth())
        before = sequence.new_tokens
        started = time.perf_counter()
        while sequence.new_tokens < before + TOKENS:
            engine.step()
        rates.append((sequence.new_tokens - before) / (time.perf_counter() - started))
    rate = median(rates)
    bandwidth = median(bandwidths)
    read = decode_bytes(model, length)
    return f"{length} | {read / 1e9:.1f} GB | {rate:.2f} | {bandwidth / 1e9:.1f} GB/s | {rate * read / bandwidth:.0%}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Shape | Context | Read for a token | Tokens/s | Bandwidth | Share |\n" + "|---" * 6 + "|")
    limits = Limits()
    (device,) = cpu_devices()
    for name, dtype in SHAPES.items():
        spec = shape_of(name)
        work = Work(1, spec.context)
        model = loaded(spec, random_tensors(spec, dtype), "auto", device, work)
        for length in (32, spec.context - 64):
            print(f"| {name}, {np.dtype(dtype)} | {measure(model, work, length, limits)} |", flush=True)
        del model
