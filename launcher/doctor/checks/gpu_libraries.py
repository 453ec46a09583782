"""CUDA libraries on LD_LIBRARY_PATH that come ahead of JAX's own."""

from launcher.devices.cuda_libraries import has_cuda_library, library_folders
from launcher.devices.host import Host
from launcher.devices.packages import installed
from launcher.doctor.fixes import clear_library_path
from launcher.doctor.result import Result


def check(host: Host) -> Result | None:
    """Other libraries are only a warning, since they may well be new enough: the `jax` check finds out."""
    if not host.nvidia.devices:
        return None
    if not (installed("nvidia-cublas") or installed("nvidia-cublas-cu12")):  # JAX has no libraries of its own
        return None
    for folder in library_folders():
        if "site-packages" not in folder and has_cuda_library(folder):
            summary = f"LD_LIBRARY_PATH puts the CUDA libraries in {folder} ahead of JAX's own"
            return Result("warn", summary, clear_library_path())
    return Result("ok", "JAX's own CUDA libraries come first")
