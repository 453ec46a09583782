"""How near the memory's bandwidth the large shapes decode, with random weights and no speculation."""

import time
from statistics import median

import ml_dtypes
import numpy as np
from limits import Limits
from random_models import random_tensors

from launcher.checks.prompts import Vocabulary
from launcher.config.files import bundled_configs, read_config
from launcher.devices.cpu import cpu_devices
from launcher.engine.peers import Peers
from launcher.engine.runtime import start_devices
from launcher.engine.startup import load_model
from launcher.mesh.memory import FLOAT32, Footprint
from launcher.mesh.planner import Demand, rank_meshes
from launcher.mesh.shapes import Work
from launcher.options import Generation

ROUNDS, TOKENS = 7, 4
SHAPES = {"gpt-neo-1.3b": np.float32, "gpt-j-6b": ml_dtypes.bfloat16}  # the types that they were released in


def measure(name: str, dtype: type, limits: Limits) -> None:
    spec, peers = read_config(bundled_configs()[name]).spec, Peers()
    tensors, work = random_tensors(spec, dtype), Work(1, spec.context)
    footprint = Footprint(spec, dict.fromkeys(tensors, np.dtype(dtype).itemsize), "auto")
    plan = rank_meshes(Demand(footprint, work, spec.context), cpu_devices())[0].plan
    vocabulary = Vocabulary(spec.vocab_size, spec.vocab_size, (), None)
    model = load_model(plan, start_devices(plan.devices, None, peers), tensors, vocabulary, peers)
    rules = model.prompt_rules(Generation(max_new_tokens=64, temperature=0, no_speculation=True))
    # Tables that are only looked up are not read.
    unread = spec.width * (0 if spec.tied_head else spec.vocab_size) + spec.width * (
        0 if spec.rotary_dims else spec.context
    )
    for length in (32, spec.context - 64):
        draft, batcher = model.draft([length] * length, 0, rules), model.batcher(work)
        batcher.admit(draft)
        batcher.step()
        draft.cached = max(draft.cached, length - 1)  # skips minutes of reading: the cache's values change no timing
        while draft.new_tokens < 2:
            batcher.step()
        in_view = sum(min(length, window or length) for window in spec.windows)
        read = model.weight_bytes - unread * np.dtype(dtype).itemsize + 2 * FLOAT32 * spec.axis_size("heads") * in_view
        rates, bandwidths = [], [limits.bandwidth()]
        for _ in range(ROUNDS):
            before, started = draft.new_tokens, time.perf_counter()
            while draft.new_tokens < before + TOKENS:
                batcher.step()
            rates.append((draft.new_tokens - before) / (time.perf_counter() - started))
            bandwidths.append(limits.bandwidth())
        rate, bandwidth = median(rates), median(bandwidths)
        cells = f"{read / 1e9:.1f} GB", f"{rate:.2f}", f"{bandwidth / 1e9:.1f} GB/s", f"{rate * read / bandwidth:.0%}"
        print(f"| {name}, {np.dtype(dtype)} | {length} | {' | '.join(cells)} |", flush=True)
        del batcher


if __name__ == "__main__":
    print("| Shape | Context | Read for a token | Tokens/s | Bandwidth | Share |\n" + "|---" * 6 + "|")
    limits = Limits()
    for name, dtype in SHAPES.items():
        measure(name, dtype, limits)
