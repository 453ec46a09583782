"""Whether this process is one of several, from the environment alone: no metadata server is asked."""

import os
from dataclasses import dataclass

from launcher.devices.tpu import bounds_size

TPU_SLICE = "TPU slice"


@dataclass(frozen=True)
class Cluster:
    kind: str
    processes: int
    process_id: int | None
    coordinator: str | None = None  # None leaves it to JAX's own detection


def find_cluster() -> Cluster | None:
    """The cluster that this process belongs to, or None."""
    # A slice of several hosts comes first, since it decides whether the TPU can start. Then JAX's own order.
    hosts = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    bounds = os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS") or ""
    listed = len(hosts.split(",")) if hosts else 0
    in_slice = bounds_size(bounds) or listed
    if in_slice > 1:
        return Cluster(TPU_SLICE, in_slice, _number("TPU_WORKER_ID", "CLOUD_TPU_TASK_ID"))
    if count := _number("OMPI_COMM_WORLD_SIZE"):
        return Cluster("Open MPI job", count, _number("OMPI_COMM_WORLD_RANK"))
    # A batch script has SLURM_NTASKS too, but only the tasks of a step run side by side.
    if "SLURM_STEP_NODELIST" in os.environ and (count := _number("SLURM_NTASKS")):
        return Cluster("Slurm step", count, _number("SLURM_PROCID"))
    return Cluster(TPU_SLICE, 1, 0) if in_slice else None


def _number(*names: str) -> int | None:
    """The value of the first of these variables that holds a number, or None."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdecimal():
            return int(value)
    return None
