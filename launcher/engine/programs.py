"""Compiles functions for every device of the mesh, on their first use, and runs them."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.mesh.axes import DATA, MODEL
from launcher.runtime.compile_cache import compile_cached

# How an array is split. One with ROWS holds each replica's part in turn.
WEIGHTS, ROWS, CACHE, WHOLE = PartitionSpec(MODEL), PartitionSpec(DATA), PartitionSpec(DATA, MODEL), PartitionSpec()


@dataclass(frozen=True)
class Program:
    """A function as one device runs it, with the splitting of its arguments and results."""

    name: str
    function: Callable[..., Any]  # its static arguments come first
    inputs: Any
    outputs: Any
    donated: tuple[int, ...] = ()


class ProgramRunner:
    def __init__(self, mesh: Mesh, identity: Hashable) -> None:
        """`identity` is all that the programs depend on, beside their arguments and our source."""
        self.mesh = mesh
        self.several_hosts = jax.process_count() > 1 and mesh.is_multi_process
        self.compiled: dict[tuple[Hashable, ...], jax.stages.Compiled] = {}  # by name first
        self._identity = identity
        self._thread = threading.local()
        # Every device must get programs in one order, or two threads' collectives would wait for each other.
        self._queueing = threading.Lock() if mesh.size > 1 else contextlib.nullcontext()

    @property
    def compile_seconds(self) -> float:
        """The time that this thread has spent compiling. With another's, its clock could run backwards."""
        return getattr(self._thread, "compile_seconds", 0.0)

    def clock(self) -> float:
        """Seconds, with compiling left out."""
        return time.perf_counter() - self.compile_seconds

    def run(self, program: Program, static: tuple[Hashable, ...], sizes: Hashable, *arguments: Any) -> Any:
        """Queues a program. `sizes` must tell apart all arguments that differ in type, which saves looking at them."""
        if self.several_hosts:
            arguments = self.on_devices(arguments)
        key = program.name, static, sizes
        if key not in self.compiled:
            started = time.perf_counter()
            jitted = partial(self.jit, program, static)
            self.compiled[key] = compile_cached((program.name, static, self._identity), jitted, arguments, self.mesh)
            self._thread.compile_seconds = self.compile_seconds + time.perf_counter() - started
        with self._queueing:
            return self.compiled[key](*arguments)

    def jit(self, program: Program, static: tuple[Hashable, ...]) -> Any:
        function = partial(program.function, *static)
        mapped = jax.shard_map(
            function, mesh=self.mesh, in_specs=program.inputs, out_specs=program.outputs, check_vma=False
        )
        inputs, outputs = jax.tree.map(partial(NamedSharding, self.mesh), (program.inputs, program.outputs))
        return jax.jit(mapped, in_shardings=inputs, out_shardings=outputs, donate_argnums=program.donated)

    def on_devices(self, tree: Any) -> Any:
        """The tree with each of the host's arrays, which hold rows, put on the mesh."""

        def placed(rows: Any) -> Any:
            if not isinstance(rows, np.ndarray):
                return rows
            return jax.make_array_from_callback(rows.shape, NamedSharding(self.mesh, ROWS), rows.__getitem__)

        return jax.tree.map(placed, tree)
