"""What the paged cache gives: steps that cost what is in them, more requests in flight, and shared prompts."""

import argparse
import os
import random
import time
from dataclasses import replace

import psutil

import launcher
from launcher.engine.core import Engine
from launcher.engine.model import Model
from launcher.mesh.shapes import Work
from launcher.sampling_params import SamplingParams

ROUNDS = 4


def add(model: Model, engine: Engine, prompts: list[list[int]], new_tokens: int) -> list:
    params = SamplingParams(max_new_tokens=new_tokens, ignore_eos=True, no_speculation=True)
    sequences = [model.new_sequence(prompt, 0, model.input_processor(params)) for prompt in prompts]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    return sequences


def random_prompt(length: int) -> list[int]:
    return random.choices(range(50000), k=length)


def one_request_on_a_large_server(model: Model) -> None:
    context = model.plan.demand.context
    engines = {size: model.engine(Work(size, context, scoring=True)) for size in (1, 32)}
    seconds: dict[int, list[float]] = {size: [] for size in engines}
    for _ in range(ROUNDS):
        for size, engine in engines.items():
            (sequence,) = add(model, engine, [random_prompt(32)], 64)
            started = time.perf_counter()
            while not sequence.is_ended:
                engine.step()
            seconds[size].append(time.perf_counter() - started)
    small, large = (64 / min(seconds[size]) for size in engines)
    print(f"one request: {small:.1f} tokens/s on a server for 1, {large:.1f} on one for 32: {large / small:.2f}")


def requests_in_flight(model: Model) -> None:
    """In the memory that holds four whole contexts."""
    context = model.plan.demand.context
    work = Work(32, context)
    full = model.plan.shape_for(work)
    budget = model.plan.memory(replace(full, pages=4 * full.pages_per_seq), scoring=False).total
    shape = replace(model.plan, budget=budget).shape_for(work)
    engine = Engine(model.executor, shape, model.proposer)
    sequences = add(model, engine, [random_prompt(168) for _ in range(32)], 32)
    most = 0
    while not all(sequence.is_ended for sequence in sequences):
        engine.step()
        most = max(most, sum(each.new_tokens > 0 for each in engine.scheduler.managers[0].tables))
    whole = shape.sequences_at_once(context)
    print(f"200-token requests in flight: {most}, in the memory of {whole} whole contexts;", end=" ")
    print(f"{engine.scheduler.preemptions} preempted")


def samples_of_one_prompt(model: Model, new_tokens: int) -> None:
    held = {}
    for samples in (1, 8):
        engine = Engine(model.executor, model.plan.shape_for(Work(8, 2048)), model.proposer)
        sequences = add(model, engine, [random_prompt(1500)] * samples, new_tokens)
        pools = engine.scheduler.managers[0].pools
        held[samples] = 0
        before = psutil.Process().memory_info().rss
        while not all(sequence.is_ended for sequence in sequences):
            engine.step()
            held[samples] = max(held[samples], sum(pool.size - pool.available for pool in pools))
        grown = psutil.Process().memory_info().rss - before
        print(f"{samples} of 1,500 + {new_tokens} tokens: {held[samples]} pages; memory grew {grown / 1e6:.0f} MB")
    print(f"eight samples over one: {held[8] / held[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2", help="for the server")
    parser.add_argument("--long-model", default="gpt-neo-125m", help="one with 2,048 positions")
    arguments = parser.parse_args()
    long_model = launcher.load(arguments.long_model)
    long_model.generate([[1]], samples=8, max_new_tokens=2000, stop=list("abcdefghijklmnopqrstuvwxyz"))  # compiles
    for new_tokens in (32, 128):
        samples_of_one_prompt(long_model, new_tokens)
    os.environ["LAUNCH_KERNELS"] = "jax"
    model = launcher.load(arguments.model, batch=32)
    one_request_on_a_large_server(model)
    requests_in_flight(model)
