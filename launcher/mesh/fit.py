"""Whether a model fits, and if not, what would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Device
from launcher.devices.memory_cap import memory_caps
from launcher.errors import DeviceError
from launcher.mesh.planner import Candidate, Demand, rank_meshes
from launcher.util.sizes import format_bytes


def fitting_plan(demand: Demand, devices: Sequence[Device], *, every_device: bool = False) -> Candidate:
    best = rank_meshes(demand, devices, every_device=every_device)[0]
    if best.shortfall:
        raise does_not_fit(best, devices)
    return best


def does_not_fit(nearest: Candidate, devices: Sequence[Device]) -> DeviceError:
    plan, memory = nearest.plan, nearest.memory
    options = [f"\n  {option}" for option in _options_that_fit(plan.demand, devices)]
    caps = "".join(f" {cap}." for cap in memory_caps()) if plan.platform == "cpu" else ""
    return DeviceError(
        f"the model is {format_bytes(nearest.shortfall)} short of fitting: on the mesh {plan.mesh} it needs "
        f"{format_bytes(memory.total)} on each device ({format_bytes(memory.weights)} of it weights), and "
        f"{plan.devices[-1].kind} has {format_bytes(plan.budget)} to spare.{caps}\n"
        + (f"Any one of these would fit:{''.join(options)}" if options else "Free some memory, or use larger devices.")
    )


def _options_that_fit(demand: Demand, devices: Sequence[Device]) -> Iterator[str]:
    def fits(changed: Demand, on: Sequence[Device] = devices) -> bool:
        return not rank_meshes(changed, on)[0].shortfall

    def with_context(changed: Demand) -> str | None:
        """The option that makes it fit: none, or the longest context that does."""
        if fits(changed):
            return ""
        shorter = (size for size in (4096, 2048, 1024, 512, 256, 128) if size < changed.work.longest)
        sized = (replace(changed, context=size, work=replace(changed.work, longest=size)) for size in shorter)
        return next((f" --context {each.context}" for each in sized if fits(each)), None)

    if demand.mesh is not None:
        demand = replace(demand, mesh=None)
        if fits(demand):
            yield "no --mesh"
            return
    if demand.whole_batch and demand.work.sequences > 1:
        most = rank_meshes(replace(demand, whole_batch=False), devices)[0]
        if not most.shortfall:
            yield f"--batch {most.shape.slots * most.plan.mesh.data}"
    if context := with_context(demand):
        yield context.strip()
    for precision in ("bfloat16", "int8", "int4"):
        narrower = demand.footprint.at_precision(precision)
        if narrower.weights(1) < demand.footprint.weights(1):
            context = with_context(replace(demand, footprint=narrower))
            if context is not None:
                yield f"--precision {precision}{context}, which rounds the weights"
    if devices[0].platform != "cpu":
        roomiest = max(devices, key=lambda device: device.free_bytes)
        counts = (count for count in (2, 3, 4, 6, 8, 16, 32, 64) if count > len(devices))
        if more := next((count for count in counts if fits(demand, [roomiest] * count)), None):
            yield f"more devices: {more} x {roomiest.kind}"
        if fits(demand, cpu_devices()):
            yield "--devices cpu"
