"""Compiles for an absent NVIDIA card, and reads the result. It needs JAX's CUDA plugin and ptxas."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh

from benchmarks.common.absent import absent_executor, batch_of
from launcher.engine.executor import Executor
from launcher.engine.model_runner import ModelRunner
from launcher.mesh.axes import DATA, MODEL
from launcher.mesh.shapes import PAGE
from launcher.spec import ModelSpec

_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*?)\)", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
_NOT_KERNELS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")


def executor_for_card(description: Path, spec: ModelSpec, precision: str) -> Executor:
    """`description` is one of XLA's files that describe a card, such as h100_sxm.txtpb."""
    topology = get_topology_desc("", "cuda", target_config=description.read_text(), topology="1x1x1")
    mesh = Mesh([[topology.devices[0]]], (DATA, MODEL))
    return absent_executor(spec, precision, mesh, lambda jitted, shapes: jitted.lower(*shapes).compile())


@dataclass(frozen=True)
class Kernel:
    """One launch, with the bytes of each of its operands and of its results."""

    name: str
    reads: list[int]
    writes: int

    @property
    def updates_in_place(self) -> bool:
        return "scatter" in self.name and self.writes == self.reads[0]


def kernels_of(program: jax.stages.Compiled) -> list[Kernel]:
    sizes = {}
    kernels = []
    for name, result, opcode, operands in _INSTRUCTION.findall(program.as_text().split("\nENTRY")[1]):
        sizes[name] = sum(_bytes_of(bits, shape) for _, bits, shape in _ARRAY.findall(result))
        if opcode not in _NOT_KERNELS:
            kernels.append(Kernel(name, [sizes[each] for each in re.findall(r"%[\w.-]+", operands)], sizes[name]))
    return kernels


def bytes_read(kernels: list[Kernel], pool_bytes: int, listed_bytes: int) -> int:
    """What the kernels read, where one that gathers from a pool of pages takes only the listed ones."""
    total = 0
    for kernel in kernels:
        reads = kernel.reads[1:] if kernel.updates_in_place else kernel.reads
        total += sum(listed_bytes if size == pool_bytes else size for size in reads)
    return total


def largest_write(kernels: list[Kernel]) -> int:
    """The largest new array. A copy of a weight or of the cache would show here."""
    return max(kernel.writes for kernel in kernels if not kernel.updates_in_place)


def _bytes_of(bits: str, shape: str) -> int:
    return math.prod(int(size) for size in shape.split(",") if size) * int(bits or 8) // 8


def waits_for_the_host(program: jax.stages.Compiled) -> bool:
    """Whether it has a branch, or a loop whose length only the device knows."""
    lines = program.as_text().splitlines()
    return any(" conditional(" in line or (" while(" in line and "known_trip_count" not in line) for line in lines)


@dataclass(frozen=True)
class DecodeStep:
    """What a compiled decode step does in each layer."""

    kernels: float
    read_bytes: float
    needed_bytes: float  # the weights, and the pages in view
    largest_write: int
    scratch_bytes: int
    smallest_matrix: int
    waits_for_the_host: bool

    @classmethod
    def of(cls, executor: Executor, runner: ModelRunner, sequences: int, position: int) -> "DecodeStep":
        spec = executor.spec
        runner.execute(batch_of(spec, [range(position, position + 1)] * sequences))
        programs = executor.programs.compiled
        key = [key for key in programs if key[0] == "layers"][-1]
        _, (windows,), ((shape, step, _), _) = key
        kernels = kernels_of(programs[key])
        page_bytes = PAGE * spec.width * np.dtype(executor.kernels.cache_type).itemsize
        layer = executor.weights.layers[0]
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(layer))
        return cls(
            kernels=len(kernels) / len(windows),
            read_bytes=bytes_read(kernels, shape.pages * page_bytes, step.pages * page_bytes) / len(windows),
            needed_bytes=weight_bytes + 2 * sequences * (position // PAGE + 1) * page_bytes,
            largest_write=largest_write(kernels),
            scratch_bytes=programs[key].memory_analysis().temp_size_in_bytes,
            smallest_matrix=sum(leaf.nbytes for leaf in jax.tree.leaves(layer.attention.out_proj.weight)),
            waits_for_the_host=any(map(waits_for_the_host, programs.values())),
        )
