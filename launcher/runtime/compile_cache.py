"""Keeps compiled programs on disk.

JAX's own cache is a setting of the whole process, an entry that is cut off there stays broken for good, and it
traces and lowers a program before it looks for it.
"""

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh

from launcher.devices.packages import installed
from launcher.model.kernels.cpu.target import CPU_FEATURES, CPU_NAME
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached

# This pass gives small loops to another code generator, which rounds otherwise: a batch would change a last bit.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


def compile_cached(identity: object, jitted: Callable[[], Any], arguments: Any, mesh: Mesh) -> jax.stages.Compiled:
    """With our source, `identity` and the arguments' types must decide the program."""
    # On jax 0.12, a loaded program's results have types that equal no other, which a loop would refuse to carry.
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
    compiled: jax.stages.Compiled
    if mesh.is_multi_process:  # processes may compile together, and would wait for one that found it cached
        compiled = jitted().lower(*arguments).compile()
    else:
        devices, folder = list(mesh.devices.flat), cache_folder("programs")
        leaves, structure = jax.tree.flatten(arguments)
        setting = fingerprint(
            (source_digest(Path(__file__).parent.parent), structure, [(leaf.shape, leaf.dtype) for leaf in leaves]),
            (jax.__version__, installed("jaxlib"), devices[0].client.platform_version, CPU_NAME, CPU_FEATURES),
            (mesh.shape, [(device.platform, device.device_kind, device.id) for device in devices]),
            (sorted(jax.config.values.items()), [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]),
        )
        # Models that differ may still share a program, so an identity only points to one.
        pointer = read_cached(folder, key := fingerprint(setting, identity))
        if not (stored := pointer and read_cached(folder, pointer.decode())):
            lowered = jitted().lower(*arguments)
            if not (stored := read_cached(folder, program_key := fingerprint(setting, lowered.as_text()))):
                program = lowered.compile(_CPU_OPTIONS if devices[0].platform == "cpu" else None)
                write_cached(folder, program_key, stored := pickle.dumps(serialize(program)))
            write_cached(folder, key, program_key.encode())
        code, inputs, outputs = pickle.loads(stored)  # from a folder that only this user can write
        compiled = deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
    return compiled
