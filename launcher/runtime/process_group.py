"""The processes of a run on several hosts. All run the same schedule on the same prompts, and the first prints."""

import contextlib
import ipaddress
import json
import logging
import math
import os
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.devices.cluster import TPU_SLICE, Cluster, find_cluster
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.errors import DeviceError, Option
from launcher.options import RunOptions
from launcher.util.validation import seconds_setting

log = logging.getLogger(__name__)

_JOIN_SECONDS = 120
_SILENCE_SECONDS = 30
_WORDS_OF_LOST_CONTACT = ("Gloo", "NCCL", "UNAVAILABLE", "DEADLINE")
_SHORTEST_MESSAGE = 4095  # bytes. Lengths are powers of 2, since each compiles once.


@dataclass(frozen=True)
class ProcessGroup:
    cluster: Cluster | None = None  # None for a process on its own

    @classmethod
    def of(cls, run: RunOptions) -> "ProcessGroup":
        """The group that the options name, or else Slurm's, Open MPI's or a TPU slice's settings."""
        if run.processes is not None:
            return cls(Cluster("run", run.processes, run.process_id, run.coordinator) if run.processes > 1 else None)
        found = find_cluster()
        if found is None or found.processes == 1:
            return cls()
        if found.kind == TPU_SLICE and (run.devices not in ("auto", "tpu") or not Host().tpus.chips):
            return cls()
        if found.process_id is None:
            raise DeviceError(
                f"this {found.kind} has {found.processes} processes, but nothing says which this one is. Give ",
                Option("coordinator"),
                ", ",
                Option("processes"),
                " and ",
                Option("process_id"),
                ".",
            )
        return cls(found)

    @property
    def is_first(self) -> bool:
        return self.cluster is None or self.cluster.process_id == 0

    def join(self, devices: tuple[Device, ...]) -> None:
        """Joins the other processes. Call it before JAX's backend starts."""
        import jax

        cluster = self.cluster
        seconds = seconds_setting("LAUNCH_JOIN_SECONDS", _JOIN_SECONDS)
        assert cluster is not None
        log.info("joining as process %d of %d, within %g s", cluster.process_id, cluster.processes, seconds)
        # Under Slurm and Open MPI, JAX deals each process one card, which is right only if they share a node.
        alone_on_node = os.environ.get("SLURM_STEP_NUM_NODES") == str(cluster.processes)
        takes_all = (
            cluster.coordinator
            or len(devices) == 1
            or alone_on_node
            or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
        )
        is_gpu = devices[0].platform == "gpu"
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        # At its own deadline JAX aborts the process, with a page of its internals.
        watchdog = threading.Timer(seconds, _give_up, [cluster, seconds])
        watchdog.start()
        try:
            jax.distributed.initialize(
                cluster.coordinator,
                cluster.processes,
                cluster.process_id,
                local_device_ids=[device.index for device in devices] if is_gpu and takes_all else None,
                cluster_detection_method="deactivate" if cluster.coordinator else None,
                initialization_timeout=int(seconds) + 30,
                heartbeat_timeout_seconds=math.ceil(seconds_setting("LAUNCH_SILENCE_SECONDS", _SILENCE_SECONDS)),
                coordinator_bind_address=cluster.coordinator if _is_literal(cluster.coordinator) else None,
            )
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"cannot join the other processes: {error}") from error
        finally:
            watchdog.cancel()
        if devices[0].platform == "cpu":
            _talk_on_the_coordinators_network()

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, which must be JSON, in the order of their ids."""
        if self.cluster is None:
            return [value]
        from launcher.runtime.jax_internals import all_gather

        message = json.dumps([self.cluster.process_id, value]).encode()
        with self.watched():
            longest = int(all_gather(np.array(len(message), np.int32)).max())
            padded = message.ljust(1 << max(longest, _SHORTEST_MESSAGE).bit_length())
            rows = all_gather(np.frombuffer(padded, np.uint8))
        by_id = dict(json.loads(row.tobytes()) for row in rows)
        return [by_id[process_id] for process_id in sorted(by_id)]

    def broadcast(self, value: Any) -> Any:
        """Process 0's value."""
        return self.gather(value)[0]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Turns the failure of a collective into an error that names its cause."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if self.cluster is None or not any(word in str(error) for word in _WORDS_OF_LOST_CONTACT):
                raise
            cause = str(error).partition("\n")[0][:200]
            raise DeviceError(f"lost contact with another process of the run: see its own output. ({cause})") from error


def _give_up(cluster: Cluster, seconds: float) -> None:
    log.error(
        "the %d processes did not all join within %g s. Check that each has started and can reach %s. "
        "LAUNCH_JOIN_SECONDS allows longer.",
        cluster.processes,
        seconds,
        cluster.coordinator or "process 0",
    )
    sys.stderr.flush()
    os._exit(DeviceError.exit_status)


def _is_literal(address: str | None) -> bool:
    """Whether an address needs no lookup. A host's name may resolve to loopback on the host itself."""
    host = (address or "").rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return host == "localhost"


def _talk_on_the_coordinators_network() -> None:
    """Gloo would announce the address of this host's name, which is often loopback."""
    from launcher.runtime import jax_internals

    coordinator = jax_internals.coordinator_address()
    host, _, port = coordinator.rpartition(":")
    family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # sends nothing
        own = route.getsockname()[0]
    if _is_literal(coordinator) or not ipaddress.ip_address(own).is_loopback:
        jax_internals.set_gloo_address(own)
