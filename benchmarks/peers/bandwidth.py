"""How near the memory's bandwidth the large shapes decode, beside llama.cpp, with random weights and no speculation."""

import argparse
import contextlib
import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.common.limits import Limits
from benchmarks.common.placed import PlacedDecoder
from benchmarks.common.random_models import decode_bytes, loaded, random_tensors, shape_of
from benchmarks.peers import random_gguf
from benchmarks.peers.engines import Job
from benchmarks.peers.entrants import Ask, Entrant, made_once, wait_for_quiet
from launcher.devices.cpu import cpu_devices
from launcher.mesh.shapes import Work
from launcher.spec import ModelSpec

TOKENS = 4  # in a round
ROOM = 64  # for all the rounds' tokens
RELEASED_AS = {"gpt-neo-1.3b": np.float32, "gpt-neo-2.7b": np.float32, "gpt-j-6b": ml_dtypes.bfloat16}
SHAPES = {
    "auto": ("gpt-neo-1.3b", "gpt-j-6b"),
    "int8": ("gpt-neo-2.7b", "gpt-j-6b"),
    "int4": ("gpt-neo-2.7b", "gpt-j-6b"),
}
HEADINGS = (
    *("Shape", "Context", "Read for a token", "Tokens/s", "Bandwidth", "Share"),
    *("llama.cpp reads", "Its tokens/s", "Its share", "launch's lead"),
)


def load_ours(spec: ModelSpec, dtype: type, precision: str, work: Work) -> Any:
    """Our model. Only its speed counts, so its rounding need not be calibrated."""
    (device,) = cpu_devices()
    return loaded(spec, random_tensors(spec, dtype), precision, device, work)


def peer_file(name: str, spec: ModelSpec, precision: str) -> Path:
    file_name = f"{name}-random-{spec.layers}x{spec.width}-{precision}.gguf"
    return made_once(file_name, partial(random_gguf.write, spec, precision))


def small_shape(name: str) -> ModelSpec:
    """A small shape that keeps the whole context."""
    return replace(shape_of(name, small=True), context=shape_of(name).context)


def measure(decoder: PlacedDecoder, ask: Ask | None, length: int, rounds: int, limits: Limits) -> list[list[float]]:
    """Each round's bandwidth, our tokens a second, and the peer's if there is one."""
    decoder.place(length, ROOM)
    decoder.decode(2)
    if ask:
        ask(Job([[1] * length], 2))
    bandwidths = []
    ours = []
    theirs = []
    for _ in range(rounds):  # in turns, since a shared machine's bandwidth drifts
        wait_for_quiet()
        bandwidths.append(limits.bandwidth())
        started = time.perf_counter()
        made = decoder.decode(TOKENS)
        ours.append(made / (time.perf_counter() - started))
        if ask:
            wait_for_quiet()
            theirs.append(TOKENS / ask(Job([], TOKENS))["seconds"])
    return [bandwidths, ours, theirs]


def rows(name: str, spec: ModelSpec, precision: str, has_peer: bool, rounds: int, limits: Limits) -> Iterator[list]:
    dtype = RELEASED_AS[name]
    label = f"{name}, {np.dtype(dtype) if precision == 'auto' else precision}"
    work = Work(1, spec.context)
    peer = contextlib.nullcontext()
    if has_peer:
        peer = Entrant("llama_cpp_placed", name, precision).running(peer_file(name, spec, precision))
    with peer as ask:
        model = load_ours(spec, dtype, precision, work)
        decoder = PlacedDecoder(model, work)
        for length in (32, spec.context - ROOM):
            bandwidths, ours, theirs = measure(decoder, ask, length, rounds, limits)
            bandwidth = median(bandwidths)
            read = decode_bytes(model, length)
            cells = [label, length, f"{read / 1e9:.2f} GB", f"{median(ours):.2f}"]
            cells += [f"{bandwidth / 1e9:.1f} GB/s", f"{median(ours) * read / bandwidth:.0%}"]
            if theirs:
                read = random_gguf.decode_bytes(spec, precision, length)
                lead = median(own / other for own, other in zip(ours, theirs, strict=True))
                cells += [f"{read / 1e9:.2f} GB", f"{median(theirs):.2f}"]
                cells += [f"{median(theirs) * read / bandwidth:.0%}", f"{lead:.2f}x"]
            yield cells + [""] * (len(HEADINGS) - len(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--precisions", nargs="+", default=["int8", "int4"], choices=SHAPES, help="default: int8 int4. auto has no peer"
    )
    parser.add_argument("--shapes", nargs="+", choices=RELEASED_AS, help="default: two for each precision")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 10), metavar="1..9")
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--prepare", action="store_true", help="only write llama.cpp's files, 15 GB for the defaults")
    parser.add_argument("--rehearse", action="store_true", help="use tiny shapes, whose figures mean nothing")
    arguments = parser.parse_args()

    shape = small_shape if arguments.rehearse else shape_of
    runs = [(name, precision) for precision in arguments.precisions for name in arguments.shapes or SHAPES[precision]]
    with_peer = [] if arguments.alone else [run for run in runs if run[1] in random_gguf.KINDS]
    for name, precision in with_peer:
        peer_file(name, shape(name), precision)
    if arguments.prepare:
        return
    print(f"| {' | '.join(HEADINGS)} |\n" + "|---" * len(HEADINGS) + "|")
    limits = Limits()
    for name, precision in runs:
        for cells in rows(name, shape(name), precision, (name, precision) in with_peer, arguments.rounds, limits):
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
        gc.collect()  # the last model must go before the next one loads
