"""Keeps compiled programs on disk.

JAX's own cache is a setting of the whole process, and an entry that is cut off there stays broken for good.
"""

import os

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh

from launcher.cache import cache_folder, fingerprint, recall, remember
from launcher.devices.packages import installed
from launcher.model.kernels.cpu.target import CPU_FEATURES, CPU_NAME


def compile_or_recall(lowered: jax.stages.Lowered, mesh: Mesh) -> jax.stages.Compiled:
    if mesh.is_multi_process:  # processes may compile together, and would wait for one that found it cached
        return lowered.compile()
    devices, folder = list(mesh.devices.flat), cache_folder("programs")
    key = fingerprint(
        lowered.as_text(),
        lowered.in_avals,  # the text omits arguments that the program does not read
        (jax.__version__, installed("jaxlib"), devices[0].client.platform_version, CPU_NAME, CPU_FEATURES),
        [(device.platform, device.device_kind, device.id) for device in devices],
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
    )
    compiled: jax.stages.Compiled
    if stored := recall(folder, key):
        compiled = deserialize_and_load(stored, lowered.in_tree, lowered.out_tree, devices[0].client, devices)
    else:
        compiled = lowered.compile()
        remember(folder, key, serialize(compiled)[0])
    return compiled
