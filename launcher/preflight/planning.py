"""The plan that `launch plan` reports, for devices that need not be here."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from launcher.devices.catalogue import KNOWN_HARDWARE, named_hardware
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gate import admit
from launcher.errors import Given, InputError
from launcher.mesh.fit import does_not_fit
from launcher.mesh.planner import Candidate, rank_meshes
from launcher.mesh.shapes import Work
from launcher.preflight.stages import Preflight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planning:
    """The meshes for a whole batch at the full context. Each stage runs on first use."""

    preflight: Preflight

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        name = self.preflight.run.devices
        if elsewhere := named_hardware(name):
            return elsewhere
        request = DeviceRequest.recognise(name)
        if request is None:
            raise InputError(
                Given("devices", name),
                ", which names no devices. For this machine, use auto, cpu, cpu:8, gpu, gpu:0,1 or tpu. For another:"
                f"\n  {KNOWN_HARDWARE}",
            )
        admission = admit(Host(), request, to_run=False)
        for notice in admission.notices:
            log.warning("%s", notice)
        return admission.devices

    @property
    def batch(self) -> int:
        return self.preflight.run.batch or self.preflight.config.batch

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Every legal mesh, the chosen one first."""
        demand = self.preflight.demand(Work(self.batch, self.preflight.context), fetch=False)
        demand = replace(demand, batch=self.batch, whole_batch=True)
        return rank_meshes(demand, self.devices)

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    def facts(self) -> dict[str, Any]:
        """The chosen mesh and its estimates, by their keys in JSON."""
        best = self.best
        plan = best.plan
        return {
            "mesh": asdict(plan.mesh),
            "devices_used": plan.mesh.size,
            "device_ids": [device.index for device in plan.devices],
            "fits": not best.shortfall,
            "bytes_per_device": best.memory.total,
            "memory": asdict(best.memory),
            "speculation_bytes": plan.draft_model_bytes,
            "host_bytes_while_loading": plan.demand.footprint.host_peak_while_loading(plan.mesh.model),
            "step_seconds": best.step.total,
        }

    def require_fit(self) -> None:
        if self.best.shortfall:
            raise does_not_fit(self.best, self.devices)
