"""Our side of the GPU run: one measurement of one model, in this process."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import ml_dtypes
import numpy as np

from benchmarks.common.random_models import decode_bytes, loaded, random_tensors, shape_of, transformers_model
from launcher.cli.workloads import Workload
from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.mesh.memory import runtime_bytes
from launcher.mesh.shapes import Work
from launcher.runtime.devices import start_devices
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec

WORKLOADS = Workload("decode", 1, 32, 128), Workload("batch", 64, 128, 128), Workload("prefill", 1, 2047, 1)


def seconds_of(work: Callable[[], object], runs: int) -> float:
    """The median time of the work, after one run that compiles."""
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def limits(device: Device, rehearse: bool) -> dict[str, object]:
    start_devices([device], None, ProcessGroup())
    import jax

    side, repeats = (256, 2) if rehearse else (8192, 20)
    matrix = jax.random.normal(jax.random.key(0), (side, side), jax.numpy.bfloat16)
    large = jax.numpy.ones(16 * side * side)
    total = jax.jit(lambda x: x.sum())
    product = jax.jit(lambda x: x @ x)
    reading = seconds_of(lambda: jax.block_until_ready([total(large) for _ in range(repeats)]), 3) / repeats
    multiplying = seconds_of(lambda: jax.block_until_ready([product(matrix) for _ in range(repeats)]), 3) / repeats
    return {"read_GB/s": large.nbytes / reading / 1e9, "bfloat16_TFLOP/s": 2 * side**3 / multiplying / 1e12}


def speed(spec: ModelSpec, precision: str, device: Device, workloads: tuple[Workload, ...]) -> dict[str, object]:
    model = loaded(spec, random_tensors(spec, ml_dtypes.bfloat16), precision, device, Work(1, 160))
    own = model.executor.mesh.devices.flat[0]
    chance = np.random.default_rng(0)

    def peak() -> int | None:
        return (own.memory_stats() or {}).get("peak_bytes_in_use")

    facts: dict[str, object] = {"weight_bytes": model.weight_bytes, "peak_after_loading": peak()}
    for work in workloads:

        def generate(work: Workload = work) -> None:
            prompts = chance.integers(spec.vocab_size, size=(work.prompts, work.prompt_tokens))
            model.generate(prompts, max_new_tokens=work.new_tokens, temperature=0, no_speculation=True)

        rate = work.counted_tokens / seconds_of(generate, 3)
        need = model.plan.memory(model.plan.shape_for(Work(work.prompts, work.prompt_tokens + work.new_tokens)), False)
        facts[work.name] = {
            "tokens/s": rate,
            "estimate_without_runtime": need.total - need.runtime,
            "peak_so_far": peak(),
        }
        if work.name == "decode":
            facts["decode_GB/s"] = rate * decode_bytes(model, work.prompt_tokens + work.new_tokens // 2) / 1e9
        elif work.name == "prefill":
            facts["prefill_TFLOP/s"] = (
                rate * 2 * spec.layers * spec.width * (4 * spec.width + 2 * spec.mlp_width) / 1e12
            )
    return facts


def accuracy(spec: ModelSpec, device: Device) -> dict[str, object]:
    """The mean distance of each type's log-probabilities from transformers' in float32, over a full context."""
    import torch

    spec = replace(spec, layers=4, windows=(spec.windows * 4)[:4])
    tensors = random_tensors(spec, np.float32)
    tokens = np.random.default_rng(0).integers(spec.vocab_size, size=spec.context)

    def theirs(dtype: str) -> np.ndarray:
        with torch.inference_mode():
            model = transformers_model(spec, dtype, "cuda" if device.platform == "gpu" else "cpu", tensors)
            logits = model(torch.tensor(tokens[None, :-1], device=model.device)).logits[0].float()
            return logits.log_softmax(1).cpu().numpy()[range(len(logits)), tokens[1:]]

    def ours(precision: str) -> np.ndarray:
        model = loaded(spec, tensors, precision, device, Work(1, spec.context, scoring=True))
        return np.array(model.generate([tokens], max_new_tokens=0, logprobs=True)[0].prompt_logprobs)

    exact = theirs("float32")
    narrow = ("bfloat16", "float16")
    results = {f"launch {name}": ours(name) for name in ("auto", *narrow)}
    results |= {f"transformers {name}": theirs(name) for name in narrow}
    return {label: float(np.abs(logprobs - exact).mean()) for label, logprobs in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["limits", "speed", "accuracy", "capped"])
    parser.add_argument("model", nargs="?", default="gpt-j-6b")
    parser.add_argument("precision", nargs="?", default="auto")
    parser.add_argument("--cap", type=float, help="bytes of the card to count as free, and to let JAX take")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    device = (cpu_devices() if arguments.rehearse else Host().devices_of("cuda"))[0]
    spec = shape_of(arguments.model, small=arguments.rehearse)
    if arguments.cap:  # JAX gets what a card of that size would leave it, beside its smaller context
        small = replace(device, memory_bytes=int(arguments.cap))
        device = replace(device, free_bytes=small.memory_bytes + runtime_bytes(device) - runtime_bytes(small))
    workloads = tuple(work.within(spec.context) for work in WORKLOADS[: 1 if arguments.cap else None])
    if arguments.part == "limits":
        facts = limits(device, arguments.rehearse)
    elif arguments.part == "accuracy":
        facts = accuracy(spec, device)
    else:
        facts = speed(spec, arguments.precision, device, workloads)
    print(json.dumps({"device": device.kind, **vars(arguments), **facts}))


if __name__ == "__main__":
    main()
