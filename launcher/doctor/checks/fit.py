"""Whether a model fits the devices' memory."""

from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.memory import fit_on
from launcher.doctor.result import Result
from launcher.mesh.planner import rank_meshes
from launcher.mesh.shapes import Work
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def check(preflight: "Preflight", host: Host) -> Result:
    demand = preflight.demand(Work(1, preflight.context), fetch=False)
    fit_on(host, host.devices, replace(demand, work=Work(1, 1)))  # fails if not even one token fits
    best = rank_meshes(demand, host.devices)[0]
    need = format_bytes(best.memory.total)
    budget = format_bytes(best.plan.budget)
    summary = f"the full context takes {need} of {budget} a device, on the mesh {best.plan.mesh}"
    if best.shortfall:
        return Result("warn", summary, "# keep prompts short, or free some memory")
    return Result("ok", summary)
