"""The engine for devices that are not here. Its programs are lowered or compiled, and never run."""

import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from benchmarks.common.random_models import as_if_calibrated
from launcher.checkpoints.tensor import sliceable
from launcher.engine.executor import Executor
from launcher.engine.programs import ProgramRunner
from launcher.engine.scheduled_batch import PICK, BatchEntry, RowOptions, ScheduledBatch
from launcher.loader.weights import WeightLoader
from launcher.mesh.axes import MODEL
from launcher.mesh.shapes import PAGE, cache_windows
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kernels.xla.products import Arithmetic
from launcher.model.transformer import Transformer
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec
from launcher.util.sizes import ceil_div

SAMPLED = RowOptions(temperature=0.9, top_k=0, top_p=1, penalty=1, top_p_first=0, entmax=0, logprobs=0)
EVERY_OPTION = RowOptions(temperature=0.9, top_k=40, top_p=0.9, penalty=1.1, top_p_first=1, entmax=1, logprobs=5)


def hollow(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class _HollowKernels(XlaKernels):
    def pack(self, pieces, inputs, outputs, dtype, kept=True):
        return hollow((inputs, outputs), dtype)

    def quantize(self, layer, storage, means, factors):
        inputs, outputs = layer.weight.shape
        groups = ceil_div(inputs, storage.group)
        integers = hollow((groups, storage.group * storage.bits // 8, outputs), np.int8)
        return integers, hollow((groups, 1, outputs), ml_dtypes.bfloat16)


class _HollowPlacement:
    def __init__(self, shards: int) -> None:
        self.shards = shards
        self.own = {0: []}

    def place(self, make):
        return jax.tree.map(lambda block: hollow((self.shards * len(block), *block.shape[1:]), block.dtype), make(0))


class _UnrunPrograms(ProgramRunner):
    """Keeps what `build` makes of each program, and gives zeros for its results."""

    def __init__(self, mesh: Any, build: Callable[[Any, Any], Any]) -> None:
        super().__init__(mesh, None)
        self._build = build
        self._results: dict[Hashable, Any] = {}
        self.seconds: dict[Hashable, float] = {}

    def run(self, program, static, sizes, *arguments):
        key = program.name, static, sizes
        if key not in self.compiled:
            started = time.perf_counter()
            jitted = self.jit(program, static)
            shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
            self.compiled[key] = self._build(jitted, shapes)
            self._results[key] = jitted.eval_shape(*shapes)
            self.seconds[key] = time.perf_counter() - started
        return jax.tree.map(lambda result: hollow(result.shape, result.dtype), self._results[key])

    def on_devices(self, tree):
        return tree


def absent_executor(
    spec: ModelSpec, precision: str, mesh: Any, build: Callable[[Any, Any], Any], cudnn_head_dim: int = 0
) -> Executor:
    """For bfloat16 weights. `build` takes a jitted function and its arguments' types."""
    tensors = {
        name: sliceable(Path(), each.shape, ml_dtypes.bfloat16, hollow(each.shape, ml_dtypes.bfloat16).__getitem__)
        for name, each in spec.tensors().items()
    }
    kernels = _HollowKernels(Arithmetic(precision=precision, cudnn_head_dim=cudnn_head_dim))
    placement = _HollowPlacement(mesh.shape[MODEL])
    loader = WeightLoader(spec, tensors, precision, placement, kernels, ProcessGroup())
    weights = as_if_calibrated(loader.load(lambda _: None), placement)
    executor = Executor(Transformer(spec, kernels), weights, mesh, spec.vocab_size)
    executor.programs = _UnrunPrograms(mesh, build)
    return executor


def batch_of(spec: ModelSpec, chunks: list[range], options: RowOptions = SAMPLED) -> ScheduledBatch:
    """A step with these positions of some sequences. It decodes if each has one."""
    entries = []
    for chunk in chunks:
        tables = [[0] * (chunk[-1] // PAGE + 1) for _ in cache_windows(spec)]
        entries.append(BatchEntry(0, chunk.start, [0] * len(chunk), tables, [PICK], options, [0, 0], []))
    return ScheduledBatch(entries, is_prefill=any(len(chunk) > 1 for chunk in chunks))
