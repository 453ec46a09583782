"""The folders of LD_LIBRARY_PATH, and which of NVIDIA's libraries they hold."""

import os
from pathlib import Path

_TOOLKIT = ("cudart", "cublas", "cublasLt", "cudnn", "cusparse", "cusolver", "cufft", "nccl", "nvJitLink", "cupti")


def library_folders() -> list[str]:
    return [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]


def has_cuda_library(folder: str) -> bool:
    """Whether a folder holds one of the libraries that JAX's wheels also bring."""
    return any(_holds(folder, name) for name in _TOOLKIT)


def has_driver(folder: str) -> bool:
    return _holds(folder, "cuda")


def _holds(folder: str, library: str) -> bool:
    return any(Path(folder).glob(f"lib{library}.so*"))
