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
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from launcher.devices.cluster import TPU_SLICE, Cluster, find_cluster
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.errors import DeviceError, InputError, Option, Part
from launcher.options import RunOptions
from launcher.runtime.card_assignment import assign_cards
from launcher.util.validation import seconds_setting

log = logging.getLogger(__name__)

_JOIN_SECONDS = 120
_SILENCE_SECONDS = 30
_WORDS_OF_LOST_CONTACT = ("Gloo", "NCCL", "UNAVAILABLE", "DEADLINE")
_SHORTEST_MESSAGE = 4095  # bytes. Lengths are powers of 2, since each compiles once.
_ALL_THREE: tuple[Part, ...] = (Option("coordinator"), ", ", Option("processes"), " and ", Option("process_id"))


@dataclass(frozen=True)
class ProcessGroup:
    cluster: Cluster | None = None  # None for a process on its own

    @classmethod
    def of(cls, run: RunOptions) -> "ProcessGroup":
        """The group that the options name. Slurm's, Open MPI's or a TPU slice's settings give what they leave out."""
        if run.processes == 1:
            return cls()
        is_asked_for = (run.coordinator, run.processes, run.process_id) != (None, None, None)
        cluster = _as_asked(run) if is_asked_for else _as_launched(run)
        if cluster is None or cluster.processes == 1:
            return cls()
        _require_complete(cluster)
        return cls(cluster)

    @property
    def is_first(self) -> bool:
        return self.cluster is None or self.cluster.process_id == 0

    def join(self, devices: Sequence[Device]) -> Sequence[Device]:
        """Joins the other processes, and returns this one's share of the devices. JAX's backend must not be started."""
        import jax

        cluster = self.cluster
        seconds = seconds_setting("LAUNCH_JOIN_SECONDS", _JOIN_SECONDS)
        assert cluster is not None
        log.info("joining as process %d of %d, within %g s", cluster.process_id, cluster.processes, seconds)
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        # At its own deadline JAX aborts the process, with a page of its internals.
        watchdog = threading.Timer(seconds, _give_up, [cluster, seconds])
        watchdog.start()
        try:
            jax.distributed.initialize(
                cluster.coordinator,
                cluster.processes,
                cluster.process_id,
                # Only a TPU slice comes here without an address. JAX then asks the cloud's metadata server.
                cluster_detection_method="deactivate" if cluster.coordinator else None,
                initialization_timeout=int(seconds) + 30,
                heartbeat_timeout_seconds=math.ceil(seconds_setting("LAUNCH_SILENCE_SECONDS", _SILENCE_SECONDS)),
                coordinator_bind_address=cluster.coordinator if _is_literal(cluster.coordinator) else None,
            )
            if devices[0].platform == "gpu":
                devices = _own_cards(cluster, devices, seconds)
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"cannot join the other processes: {error}") from error
        finally:
            watchdog.cancel()
        if devices[0].platform == "cpu":
            _talk_on_the_coordinators_network()
        return devices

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


def _as_launched(run: RunOptions) -> Cluster | None:
    found = find_cluster()
    if found and found.kind == TPU_SLICE:  # every shell on its hosts has the settings, whatever it runs
        may_use_tpu = DeviceRequest.parse(run.devices).platform in (None, "tpu")
        return found if may_use_tpu and Host().tpus.chips else None
    return found


def _as_asked(run: RunOptions) -> Cluster:
    if run.coordinator and run.processes and run.process_id is not None:
        return Cluster("run", run.processes, run.process_id, run.coordinator)
    found = find_cluster()
    if found is None:
        raise InputError(*_ALL_THREE, " belong together, outside Slurm, Open MPI and a TPU slice. Give all three.")
    if run.processes not in (None, found.processes) or (run.process_id or 0) >= found.processes:
        raise InputError(*_ALL_THREE, f" do not fit this {found.kind} of {found.processes}. Give all three, or none.")
    process_id = found.process_id if run.process_id is None else run.process_id
    return replace(found, process_id=process_id, coordinator=run.coordinator or found.coordinator)


def _require_complete(cluster: Cluster) -> None:
    problem = f"this {cluster.kind} has {cluster.processes} processes, but nothing says"
    if cluster.process_id is None:
        raise DeviceError(f"{problem} which this one is. Give ", Option("process_id"), ".")
    if cluster.coordinator is None and cluster.kind != TPU_SLICE:
        raise DeviceError(f"{problem} where the first one is. Give its HOST:PORT as ", Option("coordinator"), ".")


def _own_cards(cluster: Cluster, cards: Sequence[Device], seconds: float) -> list[Device]:
    """This process's cards. Only UUIDs tell who shares one, since a launcher may number each task's from 0."""
    from launcher.runtime.jax_internals import exchange

    assert cluster.process_id is not None
    if listed := os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        cards = [card for card in cards if str(card.index) in listed.replace(" ", "").split(",")]
    own = json.dumps([asdict(card) for card in cards])
    told = exchange("cards", own, cluster.process_id, cluster.processes, seconds)
    visible = [[Device(**card) for card in json.loads(each)] for each in told]
    return assign_cards(visible)[cluster.process_id]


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
