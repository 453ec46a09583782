"""Starts JAX on the planned devices, and confirms that it got them."""

import contextlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from launcher.devices.cluster import find_tpu_slice
from launcher.devices.device import Device
from launcher.devices.nvml import UNNAMED
from launcher.devices.sysroot import sysroot
from launcher.devices.tpu import chip_bounds_setting
from launcher.doctor.gate import ON_THE_CPU
from launcher.errors import DeviceError
from launcher.runtime.kernels import uses_cpu_kernels
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup

log = logging.getLogger(__name__)

_MARGIN = 1.2  # for workspaces and fragmentation
_CHIPS_OF_A_SLICES_HOST = "2,2,1"


def start_devices(devices: Sequence[Device], need_bytes: int | None, group: ProcessGroup) -> list[Any]:
    """JAX's own objects for these devices of this host. A program that imported JAX itself keeps its settings."""
    first = devices[0]
    backend = first.backend
    if backend == "tpu" and sysroot():
        raise DeviceError("LAUNCH_SYSROOT shows another host's TPU, which is never started. Unset it. ", *ON_THE_CPU)
    is_ours = "jax" not in sys.modules
    if is_ours:
        for name, value in runtime_settings(devices, need_bytes).items():
            os.environ.setdefault(name, value)
        if backend == "tpu" and group.cluster is None:
            os.environ.update(settings_to_leave_slice())
    import jax

    from launcher.runtime import jax_internals

    RUNTIME.mark_started()
    if is_ours:
        # Naming the backend makes JAX raise its error, where it would otherwise take the CPU.
        jax.config.update("jax_platforms", "cpu" if backend == "cpu" else f"{backend},cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", len(devices) > 1)
    if backend == "cpu" and len(devices) > max(1, jax_internals.config_values()["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):  # JAX has started: `_confirmed` says so if it matters
            jax.config.update("jax_num_cpu_devices", len(devices))
    must_join = group.cluster is not None and not jax.distributed.is_initialized()
    if must_join:
        devices = group.join(devices)
    if first.platform == "gpu" and (is_ours or must_join):  # leaves no context on the cards that we do not use
        jax.config.update(f"jax_{backend}_visible_devices", ",".join(str(each.index) for each in devices))
    try:
        started = jax.local_devices(backend=backend)
    except (RuntimeError, AssertionError) as error:
        way_on = () if backend == "cpu" else (" ", *ON_THE_CPU)
        raise DeviceError(f"JAX cannot start on {backend}: {error}\n`launch doctor` may say why.", *way_on) from error
    if group.cluster and first.platform == "gpu":  # a group that was joined earlier has its cards already
        dealt = {each.local_hardware_id for each in started}
        devices = [device for device in devices if device.index in dealt] or devices
    return _confirmed(devices, started)


def runtime_settings(devices: Sequence[Device], need_bytes: int | None) -> dict[str, str]:
    """The environment that JAX should start in."""
    if devices[0].platform == "cpu":  # XLA's threads would compete with the kernels'
        return {"PJRT_NPROC": "1"} if uses_cpu_kernels("cpu") else {}
    if devices[0].platform == "tpu":
        return {}
    # JAX would reserve 75% of each card at once. We grow on demand, and on a shared card only to the plan's need.
    fraction = 0.95
    if need_bytes and any(device.is_shared for device in devices):
        needs = [min(_MARGIN * need_bytes, device.free_bytes) / device.memory_bytes for device in devices]
        fraction = min(fraction, max(needs))
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):  # the older name: JAX refuses both at once
        settings["XLA_CLIENT_MEM_FRACTION"] = f"{fraction:.4f}"
    return settings


def settings_to_leave_slice() -> dict[str, str]:
    """The environment in which one host of a slice starts its own chips. Otherwise libtpu waits for the others."""
    tpu_slice = find_tpu_slice()
    if tpu_slice is None or tpu_slice.processes == 1:
        return {}
    settings = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_HOST_BOUNDS": "1,1,1"}
    own_bounds = chip_bounds_setting()
    settings["TPU_CHIPS_PER_PROCESS_BOUNDS"] = os.environ[own_bounds] if own_bounds else _CHIPS_OF_A_SLICES_HOST
    return settings


def _confirmed(devices: Sequence[Device], started: list[Any]) -> list[Any]:
    """The started devices that match the planned ones, in order."""
    platform = devices[0].platform
    by_index = {each.local_hardware_id if platform == "gpu" else n: each for n, each in enumerate(started)}
    found = [by_index.get(device.index) for device in devices]
    if any(each is None or each.platform != platform for each in found):
        problem = f"the plan needs {len(found)} {platform} devices, but JAX has {started}."
        if platform != "cpu":
            raise DeviceError(f"{problem} `launch doctor` may say why. ", *ON_THE_CPU)
        raise DeviceError(
            f"{problem} JAX can be split only before its first use: set JAX_NUM_CPU_DEVICES={len(found)} before "
            "Python starts."
        )
    for device, each in zip(devices, found, strict=True):
        # Only CUDA knows which of several unlike cards it calls the fastest.
        has_name = device.backend == "cuda" and not device.kind.startswith(UNNAMED)
        if has_name and each and each.device_kind != device.kind:
            log.warning(
                "gpu:%d was planned as the %s, but JAX calls it %s. If those differ, set CUDA_DEVICE_ORDER=PCI_BUS_ID",
                device.index,
                device.kind,
                each.device_kind,
            )
    return found
