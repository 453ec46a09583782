"""Keeps compiled programs on disk: in JAX's own cache for an accelerator, and in ours for the CPU.

JAX's cache also keeps a GPU's autotuning. But it traces and lowers a program before it looks for it, which on the CPU
is much of a short run.

In ours, a program is stored under its lowered text. A small second entry leads there from our source and the caller's
identity for it, which saves tracing. So models that differ, and versions of our source, share the programs that are
the same.
"""

import logging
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
from launcher.util.heap import trim_heap

log = logging.getLogger(__name__)

# This pass gives small loops to another code generator, which rounds otherwise: a batch would change a last bit.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_JAX_CACHE_BYTES = 2 << 30
_UNBOUNDED = -1  # JAX's default for the size of its cache


def compile_cached(identity: object, jitted: Callable[[], Any], arguments: Any, mesh: Mesh) -> jax.stages.Compiled:
    """The program of `jitted()` for these arguments. With our source, `identity` and their types must decide it."""
    # On jax 0.12, a loaded program's results have types that equal no other, which a loop would refuse to carry.
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    if not mesh.is_multi_process:  # processes may compile together, and would wait for one that found it cached
        if _is_cpu(mesh):
            program = _compile_with_own_cache(identity, jitted, arguments, mesh)
            trim_heap()  # compiling or loading a program frees much more than it keeps
            return program
        _turn_on_jax_cache()
    compiled: jax.stages.Compiled = jitted().lower(*arguments).compile()
    return compiled


def compiler_identity(device: Any) -> object:
    """The versions and flags of the compiler behind one of JAX's devices."""
    versions = jax.__version__, installed("jaxlib"), jax_internals.platform_version(device)
    return versions, [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]


def _is_cpu(mesh: Mesh) -> bool:
    return bool(mesh.devices.flat[0].platform == "cpu")


def _turn_on_jax_cache() -> None:
    """Gives JAX's cache a private folder and a bound, unless the user or the host program has set them."""
    settings = jax_internals.config_values()
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder("jax")
    if folder is None or not os.access(folder, os.W_OK):  # JAX writes even to read, and would warn each time
        return
    if settings["jax_compilation_cache_max_size"] == _UNBOUNDED and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        jax.config.update("jax_compilation_cache_max_size", _JAX_CACHE_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax_internals.drop_unreadable_entries(folder)


def _compile_with_own_cache(
    identity: object, jitted: Callable[[], Any], arguments: Any, mesh: Mesh
) -> jax.stages.Compiled:
    devices = list(mesh.devices.flat)
    environment = _environment(mesh)
    folder = cache_folder("programs")
    leaves, structure = jax.tree.flatten(arguments)
    types = [(leaf.shape, leaf.dtype) for leaf in leaves]
    shortcut = fingerprint(environment, source_digest(Path(__file__).parent.parent), identity, structure, types)
    known_key = read_cached(folder, shortcut)
    if known_key and (program := _load(folder, known_key.decode(), devices)):
        return program

    lowered = jitted().lower(*arguments)
    key = fingerprint(environment, structure, jax.tree.structure(lowered.out_info), lowered.as_text())
    program = _load(folder, key, devices)
    if program is None:
        program = lowered.compile(_CPU_OPTIONS)
        write_cached(folder, key, jax_internals.serialize_executable(program))
    write_cached(folder, shortcut, key.encode())
    return program


def _load(folder: Path | None, key: str, devices: list[Any]) -> jax.stages.Compiled | None:
    """The cached program, or None if it is absent or does not load."""
    stored = read_cached(folder, key)
    if stored is None:
        return None
    try:
        return jax_internals.load_executable(stored, devices)
    except Exception as error:  # unpickling can raise anything
        log.debug("a cached program does not load, and is compiled again: %s", error)
        return None


def _environment(mesh: Mesh) -> object:
    """All that a program for the CPU depends on, beside its own text."""
    devices = list(mesh.devices.flat)
    return (
        compiler_identity(devices[0]),
        (CPU_NAME, CPU_FEATURES, _CPU_OPTIONS),
        (mesh.shape, [device.id for device in devices]),
        sorted(jax_internals.config_values().items()),
    )
