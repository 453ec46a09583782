"""Whether this process is one of several, from the environment alone: no metadata server is asked."""

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from launcher.devices import slurm
from launcher.devices.sysroot import read
from launcher.devices.tpu import bounds_size

TPU_SLICE = "TPU slice"

_LOOPBACK = "127.0.0.1"
_TPU_PORT = 8482  # as JAX chooses
_JOB_PORTS = range(61440, 65536)  # above those that Linux gives to outgoing connections


@dataclass(frozen=True)
class Cluster:
    kind: str
    processes: int
    process_id: int | None
    coordinator: str | None = None  # process 0's HOST:PORT, if anything gives it


def find_cluster() -> Cluster | None:
    """The cluster that this process belongs to, or None."""
    # A slice of several hosts decides whether the TPU can start. Under Slurm, mpirun's helpers are the step's tasks.
    tpu_slice = find_tpu_slice()
    if tpu_slice and tpu_slice.processes > 1:
        return tpu_slice
    return _open_mpi_job() or _slurm_step() or tpu_slice


def find_tpu_slice() -> Cluster | None:
    hosts = _tpu_hosts()
    bounds = os.environ.get("TPU_PROCESS_BOUNDS") or os.environ.get("TPU_HOST_BOUNDS") or ""
    count = bounds_size(bounds) or len(hosts)
    if count <= 1:
        return Cluster(TPU_SLICE, 1, 0) if count else None
    first = hosts[0].partition(":")[0] if hosts else None
    return Cluster(TPU_SLICE, count, _number("TPU_WORKER_ID", "CLOUD_TPU_TASK_ID"), _address(first, _TPU_PORT))


def _tpu_hosts() -> list[str]:
    if path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH"):
        listed = read(Path(path))
    else:
        listed = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return listed.replace(",", " ").split()


def _open_mpi_job() -> Cluster | None:
    count = _number("OMPI_COMM_WORLD_SIZE")
    if not count:
        return None
    rank = _number("OMPI_COMM_WORLD_RANK")
    host: str | None
    if _number("OMPI_COMM_WORLD_LOCAL_SIZE") == count:
        host = _LOOPBACK
    elif rank == 0 and not _is_beside_mpirun():
        host = None
    else:  # no variable names rank 0's host, but it is mpirun's if that host has any rank
        host = _host_of_mpirun()
    job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid", "")  # noqa: SIM112
    return Cluster("Open MPI job", count, rank, _address(host, _port_of(job)))


def _host_of_mpirun() -> str | None:
    # Version 4 gives 1531576320.0;tcp://10.0.0.1,10.1.0.1:34911, or the same with tcp6://[fd00::1,fd01::1]:34911.
    uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    if address := re.search(r"tcp://([0-9.]+)", uri):
        return address[1]
    if address := re.search(r"tcp6://\[([0-9a-f:]+)", uri):
        return f"[{address[1]}]"
    # Version 5 names the job prterun-HOST-PID@1.
    name = re.fullmatch(r"[^-]+-(.+)-[0-9]+@[0-9]+", os.environ.get("PMIX_NAMESPACE", ""))
    return name[1] if name else None


def _is_beside_mpirun() -> bool:
    """Whether this host's PMIx server is mpirun itself, which is number 0 among its helpers."""
    server = os.environ.get("PMIX_SERVER_URI2", "").partition(";")[0]
    return not server or server.endswith(".0")


def _slurm_step() -> Cluster | None:
    # SLURM_NTASKS counts the allocation's tasks, even in a batch script or salloc's shell, so the step's comes first.
    count = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if not count or "SLURM_STEP_NODELIST" not in os.environ:
        return None
    if slurm.is_interactive_shell():
        return Cluster("Slurm shell", 1, 0)
    is_on_one_node = _number("SLURM_STEP_NUM_NODES") == 1
    host = _LOOPBACK if is_on_one_node else slurm.first_node(os.environ["SLURM_STEP_NODELIST"])
    step = f"{_number('SLURM_JOB_ID')}.{_number('SLURM_STEP_ID')}"  # a job's steps may run side by side
    return Cluster("Slurm step", count, _number("SLURM_PROCID"), _address(host, _port_of(step)))


def _port_of(job: str) -> int:
    """A port that a job's processes agree on, and that another job on the host is unlikely to take."""
    return _JOB_PORTS[zlib.crc32(os.fsencode(job)) % len(_JOB_PORTS)]


def _address(host: str | None, port: int) -> str | None:
    """The coordinator's address, which JAX's own variables override, or None if its host is unknown."""
    if named := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return named
    return f"{host}:{_number('JAX_COORDINATOR_PORT') or port}" if host else None


def _number(*names: str) -> int | None:
    """The value of the first of these variables that holds a number, or None."""
    for name in names:
        value = os.environ.get(name, "")
        if value.isdecimal():
            return int(value)
    return None
