"""Keeps compiled programs on disk.

JAX's own cache is a setting of the whole process, an entry that is cut off there stays broken for good, and it
traces and lowers a program before it looks for it.

A program is stored under its lowered text. A small second entry leads there from our source and the caller's identity
for it, which saves tracing. So models that differ, and versions of our source, share the programs that are the same.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from launcher.devices.packages import installed
from launcher.model.kernels.cpu.target import CPU_FEATURES, CPU_NAME
from launcher.runtime import jax_internals
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached

# This pass gives small loops to another code generator, which rounds otherwise: a batch would change a last bit.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


def compile_cached(identity: object, jitted: Callable[[], Any], arguments: Any, mesh: Mesh) -> jax.stages.Compiled:
    """The program of `jitted()` for these arguments. With our source, `identity` and their types must decide it."""
    # On jax 0.12, a loaded program's results have types that equal no other, which a loop would refuse to carry.
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    if mesh.is_multi_process:  # processes may compile together, and would wait for one that found it cached
        compiled: jax.stages.Compiled = jitted().lower(*arguments).compile()
        return compiled

    devices = list(mesh.devices.flat)
    options = _CPU_OPTIONS if devices[0].platform == "cpu" else None
    environment = _environment(mesh), options
    folder = cache_folder("programs")
    leaves, structure = jax.tree.flatten(arguments)
    types = [(leaf.shape, leaf.dtype) for leaf in leaves]
    shortcut = fingerprint(environment, source_digest(Path(__file__).parent.parent), identity, structure, types)
    known_key = read_cached(folder, shortcut)
    stored = read_cached(folder, known_key.decode()) if known_key else None
    if stored is None:
        lowered = jitted().lower(*arguments)
        key = fingerprint(environment, structure, jax.tree.structure(lowered.out_info), lowered.as_text())
        stored = read_cached(folder, key)
        if stored is None:
            stored = jax_internals.serialize_executable(lowered.compile(options))
            write_cached(folder, key, stored)
        write_cached(folder, shortcut, key.encode())
    return jax_internals.load_executable(stored, devices)


def _environment(mesh: Mesh) -> object:
    """All that a compiled program depends on, beside its own text."""
    devices = list(mesh.devices.flat)
    return (
        (jax.__version__, installed("jaxlib"), jax_internals.platform_version(devices[0])),
        (CPU_NAME, CPU_FEATURES),
        (mesh.shape, [(device.platform, device.device_kind, device.id) for device in devices]),
        sorted(jax_internals.config_values().items()),
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    )
