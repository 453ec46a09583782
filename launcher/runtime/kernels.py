"""Chooses the kernels for a device."""

import os
import re
from typing import TYPE_CHECKING, Any

from launcher.devices.cpu import usable_cores
from launcher.devices.device import Platform
from launcher.errors import InputError, brief

if TYPE_CHECKING:
    from launcher.model.kernels import Kernels


def choose_kernels(device: Any, precision: str) -> "Kernels":
    """The kernels for one of JAX's devices."""
    if uses_cpu_kernels(device.platform):
        from launcher.model.kernels.cpu.calls import CpuKernels

        return CpuKernels(usable_cores(), precision)
    from launcher.model.kernels.xla.calls import XlaKernels
    from launcher.model.kernels.xla.products import Arithmetic

    return XlaKernels(Arithmetic(native_types(device), precision, _cudnn_head_dim(device)), usable_cores())


def native_types(device: Any) -> tuple[str, ...]:
    """The 16-bit types that one of JAX's devices multiplies. NVIDIA's cards have had bfloat16 since capability 8."""
    if device.platform == "tpu":
        return ("bfloat16",)
    is_old = re.fullmatch(r"[0-7]\.\d", getattr(device, "compute_capability", ""))
    return ("float16",) if is_old else ("bfloat16", "float16")


def _cudnn_head_dim(device: Any) -> int:
    """The largest head that JAX gives to cuDNN's fused attention on a device, or 0. ROCm's capabilities are names."""
    capability = re.fullmatch(r"(\d+)\.\d", getattr(device, "compute_capability", ""))
    major = int(capability[1]) if capability else 0
    return {8: 128, 9: 256}.get(major, 128 if major > 9 else 0)


def uses_cpu_kernels(platform: Platform) -> bool:
    choice = os.environ.get("LAUNCH_KERNELS")
    if choice not in (None, "", "jax"):
        raise InputError(f"LAUNCH_KERNELS is {brief(choice)}. Set it to jax, or unset it.")
    return platform == "cpu" and not choice
