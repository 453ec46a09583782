"""Whether a model fits, and if not, what would."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Device, by_kind
from launcher.devices.memory_cap import memory_caps
from launcher.errors import DeviceError, Option, Part
from launcher.mesh.planner import Candidate, Demand, rank_meshes
from launcher.util.sizes import format_bytes

_SHORTER_CONTEXTS = (4096, 2048, 1024, 512, 256, 128)
_DEVICE_COUNTS = (2, 3, 4, 6, 8, 16, 32, 64)

_Remedy = list[Part]  # one line of advice


def fitting_plan(demand: Demand, devices: Sequence[Device], *, every_device: bool = False) -> Candidate:
    """The best mesh for a demand. Raises DeviceError if none fits."""
    best = rank_meshes(demand, devices, every_device=every_device)[0]
    if best.shortfall:
        raise does_not_fit(best, devices)
    return best


def does_not_fit(nearest: Candidate, devices: Sequence[Device]) -> DeviceError:
    """The error that gives the shortfall, and each change that would make the model fit."""
    plan = nearest.plan
    memory = nearest.memory
    caps = "".join(f" {cap}." for cap in memory_caps()) if plan.platform == "cpu" else ""
    shortfall = (
        f"the model is {format_bytes(nearest.shortfall)} short of fitting: on the mesh {plan.mesh} it needs "
        f"{format_bytes(memory.total)} on each device ({format_bytes(memory.weights)} of it weights), and "
        f"{plan.devices[-1].kind} has {format_bytes(plan.budget)} to spare.{caps}\n"
    )
    remedies = list(_remedies(plan.demand, devices))
    if not remedies:
        return DeviceError(shortfall, "Free some memory, or use larger devices.")
    parts: list[Part] = [shortfall, "Any one of these would fit:"]
    for remedy in remedies:
        parts += ["\n  ", *remedy]
    return DeviceError(*parts)


def _remedies(demand: Demand, devices: Sequence[Device]) -> Iterator[_Remedy]:
    if demand.mesh is not None:
        demand = replace(demand, mesh=None)
        if _fits(demand, devices):
            yield ["no ", Option("mesh")]
            return
    if demand.whole_batch and demand.work.sequences > 1:
        most = rank_meshes(replace(demand, whole_batch=False), devices)[0]
        if not most.shortfall:
            yield [Option("batch", most.shape.sequences_at_once(demand.work.longest) * most.plan.mesh.data)]
    if context := _shorter_context(demand, devices):
        yield [Option("context", context)]
    yield from _narrower_precisions(demand, devices)
    if devices[0].platform != "cpu":
        yield from _other_devices(demand, devices)


def _narrower_precisions(demand: Demand, devices: Sequence[Device]) -> Iterator[_Remedy]:
    for precision in ("bfloat16", "int8", "int4"):
        footprint = demand.footprint.at_precision(precision)
        if footprint.weights(1) >= demand.footprint.weights(1):
            continue
        narrower = replace(demand, footprint=footprint)
        if _fits(narrower, devices):
            yield [Option("precision", precision), ", which rounds the weights"]
        elif context := _shorter_context(narrower, devices):
            yield [Option("precision", precision), " ", Option("context", context), ", which rounds the weights"]


def _other_devices(demand: Demand, devices: Sequence[Device]) -> Iterator[_Remedy]:
    roomiest = max(devices, key=lambda device: device.free_bytes)
    at_hand = len(by_kind(devices)[roomiest.kind])
    for count in _DEVICE_COUNTS:
        is_sold = roomiest.platform != "tpu" or count.bit_count() == 1
        if is_sold and count > at_hand and _fits(demand, [roomiest] * count):
            yield [f"more devices: {count} x {roomiest.kind}"]
            break
    if _fits(demand, cpu_devices()):
        yield [Option("devices", "cpu")]


def _shorter_context(demand: Demand, devices: Sequence[Device]) -> int | None:
    """The longest context that makes a demand fit, or None if it fits already or no context would do."""
    if _fits(demand, devices):
        return None
    for context in _SHORTER_CONTEXTS:
        shorter = replace(demand, context=context, work=replace(demand.work, longest=context))
        if context < demand.work.longest and _fits(shorter, devices):
            return context
    return None


def _fits(demand: Demand, devices: Sequence[Device]) -> bool:
    return not rank_meshes(demand, devices)[0].shortfall
