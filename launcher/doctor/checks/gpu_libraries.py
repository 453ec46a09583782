"""CUDA libraries on LD_LIBRARY_PATH that come ahead of JAX's own."""

import os
from pathlib import Path

from launcher.devices.host import Host
from launcher.devices.packages import installed
from launcher.doctor.result import Result

_CUDA_LIBRARIES = (
    "cudart",
    "cublas",
    "cublasLt",
    "cudnn",
    "cusparse",
    "cusolver",
    "cufft",
    "nccl",
    "nvJitLink",
    "cupti",
)


def check(host: Host) -> Result | None:
    """Other libraries are only a warning, since they may well be new enough: the `jax` check finds out."""
    if not host.nvidia.devices:
        return None
    if not (installed("nvidia-cublas") or installed("nvidia-cublas-cu12")):  # JAX has no libraries of its own
        return None
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if folder and "site-packages" not in folder and _has_cuda_library(Path(folder)):
            summary = f"LD_LIBRARY_PATH puts the CUDA libraries in {folder} ahead of JAX's own"
            return Result("warn", summary, "unset LD_LIBRARY_PATH")
    return Result("ok", "JAX's own CUDA libraries come first")


def _has_cuda_library(folder: Path) -> bool:
    return any(list(folder.glob(f"lib{name}.so*")) for name in _CUDA_LIBRARIES)
