"""Starts JAX on the planned devices, and confirms that it got them."""

import contextlib
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.checks.gate import ON_THE_CPU
from launcher.devices.sysroot import sysroot
from launcher.errors import DeviceError, InputError, brief
from launcher.mesh.axes import DATA, MODEL
from launcher.mesh.planner import Plan

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from launcher.model.kernels import Kernels

log = logging.getLogger(__name__)

_GPU_SLACK_BYTES = 512 << 20  # for workspaces and fragmentation
_SHARED_BELOW = 0.9  # a card with less of its memory free is someone else's too


def start_mesh(plan: Plan) -> "Mesh":
    """A program that imported JAX itself keeps its own settings."""
    backend = plan.devices[0].backend
    if backend == "tpu" and sysroot():
        raise DeviceError(f"LAUNCH_SYSROOT shows another host's TPU, which is never started. Unset it. {ON_THE_CPU}")
    is_ours = "jax" not in sys.modules
    if is_ours:
        for name, value in runtime_settings(plan).items():
            os.environ.setdefault(name, value)
    import jax

    if is_ours:
        # Naming the backend makes JAX raise its error, where it would otherwise take the CPU.
        jax.config.update("jax_platforms", "cpu" if backend == "cpu" else f"{backend},cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", plan.mesh.size > 1)
        if plan.devices[0].platform == "gpu":  # leaves no context on the cards that we do not use
            jax.config.update(f"jax_{backend}_visible_devices", ",".join(str(each.index) for each in plan.devices))
    if backend == "cpu" and plan.mesh.size > max(1, jax.config.values["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):  # JAX has started: `confirm` says so if it matters
            jax.config.update("jax_num_cpu_devices", plan.mesh.size)
    try:
        started = jax.devices(backend)
    except (RuntimeError, AssertionError) as error:
        way_on = "" if backend == "cpu" else f" {ON_THE_CPU}"
        raise DeviceError(f"JAX cannot start on {backend}: {error}\n`launch doctor` may say why.{way_on}") from error
    return jax.sharding.Mesh(np.array(confirm(plan, started)).reshape(plan.mesh.data, -1), (DATA, MODEL))


def runtime_settings(plan: Plan) -> dict[str, str]:
    first = plan.devices[0]
    if first.platform == "cpu":
        return {"PJRT_NPROC": "1"} if _uses_cpu_kernels(plan) else {}  # XLA's threads would compete with the kernels'
    if first.platform == "tpu":
        return {}
    # JAX would reserve 75% of each card at once. We grow on demand, and on a shared card only to the plan's need.
    share = 0.95
    if any(device.free_bytes < _SHARED_BELOW * device.memory_bytes for device in plan.devices):
        need = 1.1 * plan.largest_need() + _GPU_SLACK_BYTES
        share = min(share, max(min(need, device.free_bytes) / device.memory_bytes for device in plan.devices))
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):  # the older name: JAX refuses both at once
        settings["XLA_CLIENT_MEM_FRACTION"] = f"{share:.4f}"
    return settings


def confirm(plan: Plan, started: list[Any]) -> list[Any]:
    """JAX's own objects for the planned devices."""
    first = plan.devices[0]
    by_index = {each.local_hardware_id if first.platform == "gpu" else n: each for n, each in enumerate(started)}
    found = [by_index.get(device.index) for device in plan.devices]
    if any(each is None or each.platform != first.platform for each in found):
        cure = (
            f"JAX can be split only before its first use: set JAX_NUM_CPU_DEVICES={len(found)} before Python starts."
            if first.platform == "cpu"
            else f"`launch doctor` may say why. {ON_THE_CPU}"
        )
        raise DeviceError(f"the plan needs {len(found)} {first.platform} devices, but JAX has {started}. {cure}")
    for device, each in zip(plan.devices, found, strict=True):
        # Only CUDA knows which of several unlike cards it calls the fastest.
        if device.backend == "cuda" and each and each.device_kind != device.kind:
            log.warning(
                "gpu:%d was planned as the %s, but JAX calls it %s. If those differ, set CUDA_DEVICE_ORDER=PCI_BUS_ID",
                *(device.index, device.kind, each.device_kind),
            )
    return found


def choose_kernels(plan: Plan) -> "Kernels":
    if _uses_cpu_kernels(plan):
        from launcher.model.kernels.cpu.calls import CpuKernels

        return CpuKernels()
    from launcher.model.kernels.plain import PlainKernels

    return PlainKernels()


def _uses_cpu_kernels(plan: Plan) -> bool:
    choice = os.environ.get("LAUNCH_KERNELS")
    if choice not in (None, "", "jax"):
        raise InputError(f"LAUNCH_KERNELS is {brief(choice)}. Set it to jax, or unset it.")
    return plan.devices[0].platform == "cpu" and not choice
