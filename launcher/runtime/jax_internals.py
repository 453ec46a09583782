"""Every use of JAX's private and experimental interfaces. Importing this module checks JAX's version."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from launcher.util.versions import require_tested

require_tested("jax", jax.__version__)


def config_values() -> dict[str, Any]:
    """Every setting of JAX, by name."""
    return dict(jax.config.values)


def platform_version(device: Any) -> str:
    """The version of the runtime and driver behind a device."""
    return str(device.client.platform_version)


def serialize_executable(program: jax.stages.Compiled) -> bytes:
    from jax.experimental.serialize_executable import serialize

    return pickle.dumps(serialize(program))


def load_executable(stored: bytes, devices: Sequence[Any]) -> jax.stages.Compiled:
    """The inverse of `serialize_executable`. It unpickles, so the bytes must be ones that only this user can write."""
    from jax.experimental.serialize_executable import deserialize_and_load

    code, inputs, outputs = pickle.loads(stored)
    program: jax.stages.Compiled = deserialize_and_load(code, inputs, outputs, devices[0].client, devices)
    return program


def drop_unreadable_entries(folder: Path) -> None:
    """Has JAX's cache in this folder replace an entry that does not load. JAX would keep it, and compile every time."""
    from jax._src import compilation_cache

    read = compilation_cache.get_executable_and_time

    def read_or_drop(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(key, *arguments, **options)
        except Exception:  # decompressing and loading can raise anything
            entry = folder / f"{key}-cache"
            if not entry.exists():  # the host program has moved the cache since
                raise
            entry.unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = read_or_drop  # type: ignore[assignment]


def along_links(devices: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """A box of a TPU slice's devices as an array of this shape, whose last axis gets the best links."""
    from jax.experimental.mesh_utils import create_device_mesh

    return np.asarray(create_device_mesh(shape, devices, allow_split_physical_axes=True))


def all_gather(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked."""
    from jax.experimental.multihost_utils import process_allgather

    return np.asarray(process_allgather(array))


def coordinator_address() -> str:
    """The HOST:PORT that this process joined, which JAX may have detected itself."""
    from jax._src import distributed

    return str(distributed.global_state.coordinator_address)


def exchange(topic: str, text: str, process_id: int, processes: int, seconds: float) -> list[str]:
    """Every process's text, by way of the coordinator. Unlike a collective, it works before the backend starts."""
    from jax._src import distributed

    client = distributed.global_state.client
    assert client is not None
    client.key_value_set(f"launch/{topic}/{process_id}", text)
    milliseconds = int(1000 * seconds)
    return [client.blocking_key_value_get(f"launch/{topic}/{number}", milliseconds) for number in range(processes)]


def set_gloo_address(address: str) -> None:
    """Has the CPU's collectives announce this address. JAX has no setting for it. Call it before the backend starts."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    xla_bridge.register_backend_factory("cpu", lambda: xla_bridge.make_cpu_client(collectives), fail_quietly=False)
