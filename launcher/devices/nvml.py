"""Reads NVIDIA's cards through NVML, which starts no CUDA context. `nvml` is the module pynvml, once it has started."""

import os
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from launcher.devices.cpu import memory_limits
from launcher.devices.cuda_visibility import Card, Users
from launcher.devices.mps import behind_mps

UNNAMED = "unnamed NVIDIA card"


def read_cards(nvml: Any) -> tuple[tuple[Card, ...], tuple[str, ...]]:
    """The cards that work and that this process may use, and a line for each that has failed."""
    cards = []
    failures = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            cards.append(_read_card(nvml, nvml.nvmlDeviceGetHandleByIndex(index), str(index)))
        except nvml.NVMLError_NoPermission:  # it is another job's or another container's
            continue
        except nvml.NVMLError as error:
            failures.append(f"nvidia-smi's GPU {index} has failed: {error}")
    return tuple(cards), tuple(failures)


def optional(nvml: Any, query: Callable[..., Any], *arguments: Any) -> Any:
    """A query's answer, or None for what this card or driver does not tell. A lost card still raises."""
    try:
        return query(*arguments)
    except nvml.NVMLError_GpuIsLost:
        raise
    except (nvml.NVMLError, UnicodeDecodeError):  # under WSL2, driver 555 gives names that are no text
        return None


def _read_card(nvml: Any, handle: Any, place: str) -> Card:
    mode = optional(nvml, nvml.nvmlDeviceGetComputeMode, handle)
    cores = optional(nvml, nvml.nvmlDeviceGetNumGpuCores, handle) or 0
    clock = optional(nvml, nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_SM) or 0
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    card = replace(
        _read_part(nvml, handle, place, (major, minor)),
        speed=cores * clock,
        exclusive=mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        prohibited=mode == nvml.NVML_COMPUTEMODE_PROHIBITED,
    )
    mig = optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if mig and mig[0] == nvml.NVML_DEVICE_MIG_ENABLE:
        return replace(card, instances=_read_instances(nvml, handle, card, place))
    return behind_mps(card, _users(nvml, nvml.nvmlDeviceGetMPSComputeRunningProcesses, handle))


def _read_instances(nvml: Any, handle: Any, card: Card, place: str) -> tuple[Card, ...]:
    instances = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        part = optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)
        if part is None:
            continue
        path = f"{nvml.nvmlDeviceGetGpuInstanceId(part)}/{nvml.nvmlDeviceGetComputeInstanceId(part)}"
        instance = replace(
            _read_part(nvml, part, f"{place}/{path}", card.capability),
            exclusive=card.exclusive,
            prohibited=card.prohibited,
            mig_path=f"MIG-{card.uuid}/{path}",
        )
        instances.append(behind_mps(instance, _users(nvml, nvml.nvmlDeviceGetMPSComputeRunningProcesses, part)))
    return tuple(instances)


def _read_part(nvml: Any, handle: Any, place: str, capability: tuple[int, int]) -> Card:
    """What a whole card and a MIG instance both tell of themselves."""
    total, free = _memory(nvml, handle)
    # Cards of one name share a mesh, so a made-up one must tell unlike cards apart.
    made_up_name = f"{UNNAMED} (sm_{capability[0]}{capability[1]}, {total / 2**30:.0f} GiB)"
    name = optional(nvml, nvml.nvmlDeviceGetName, handle) or made_up_name
    uuid = optional(nvml, nvml.nvmlDeviceGetUUID, handle) or f"{socket.gethostname()}/{place}"
    users = _users(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Card(name, uuid, total, free, capability, users=users)


def _memory(nvml: Any, handle: Any) -> tuple[int, int]:
    """The total and free bytes."""
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError_NoPermission:  # the parent of MIG instances, in a container
        return 0, 0
    except nvml.NVMLError_NotSupported:  # a card that shares the machine's memory
        return memory_limits()
    return memory.total, memory.free


def _users(nvml: Any, query: Callable[..., Any], handle: Any) -> Users:
    running = optional(nvml, query, handle) or ()
    return tuple((user.pid, user.usedGpuMemory) for user in running if user.pid != os.getpid())
