"""Lists the legal meshes, and takes the fastest that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from launcher.devices.catalogue import Speed, speed_of
from launcher.devices.device import Device, Platform
from launcher.errors import DeviceError
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint, Memory, runtime_bytes
from launcher.mesh.shapes import Work, WorkShape
from launcher.mesh.timing import StepTime, step_time
from launcher.util.sizes import format_bytes

# Sequences at once on each copy of the model. Past these, a step is bound by arithmetic.
_DEFAULT_SLOTS = {"cpu": 16, "gpu": 64, "tpu": 64}
_USABLE_MEMORY = 0.95  # the rest is for what the estimate misses
_WORTH_MORE_DEVICES = 1.05  # the estimate cannot tell smaller gains
_WORTH_A_DRAFT_MODEL = (
    100_000_000  # bytes of weights. Fewer stay in the processor's caches, or take less than a dispatch.
)

_Group = tuple[int, list[Device]]  # the devices of one copy of the model, after the least free memory among them


@dataclass(frozen=True)
class Demand:
    footprint: Footprint
    work: Work
    context: int
    batch: int | None = None  # the most sequences in flight, over all copies
    mesh: MeshShape | None = None
    whole_batch: bool = False  # if not, a run makes do with as many sequences as fit


@dataclass(frozen=True)
class Plan:
    demand: Demand
    mesh: MeshShape
    groups: Sequence[_Group] = field(repr=False)  # the mesh takes the first of these, one for each copy
    platform: Platform
    budget: int  # bytes, on its fullest device
    runtime_bytes: int
    speed: Speed
    across_hosts: bool  # whether a copy of the model spans hosts

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(device for _, group in self.groups[: self.mesh.data] for device in group)

    def memory(self, shape: WorkShape, scoring: bool) -> Memory:
        return self.demand.footprint.memory(shape, self.mesh.model, self.platform, scoring, self.runtime_bytes)

    @cached_property
    def draft_model_bytes(self) -> int:
        """For speculation's copy of the model, which gets them only if they are at most half of what is left."""
        footprint, work, shards = self.demand.footprint, self.demand.work, self.mesh.model
        if self.platform != "cpu" or footprint.is_integer or footprint.weights(shards) < _WORTH_A_DRAFT_MODEL:
            return 0
        wanted = footprint.as_int8.weights(shards)
        left = self.budget - self.memory(self._shape_within(work, self.budget), work.scoring).total
        return wanted if 2 * wanted <= left else 0

    def fitted_shape(self, work: Work) -> WorkShape:
        """The step of the ladder for this work, with fewer slots if memory is short. Even one may not fit."""
        return self._shape_within(work, self.budget - self.draft_model_bytes)

    def _shape_within(self, work: Work, budget: int) -> WorkShape:
        demand, copies = self.demand, self.mesh.data
        most = -(-demand.batch // copies) if demand.batch else _DEFAULT_SLOTS[self.platform]
        shape = WorkShape.for_work(-(-work.sequences // copies), most, work.longest, demand.context)
        while shape.slots > 1 and not demand.whole_batch and self.memory(shape, work.scoring).total > budget:
            shape = replace(shape, slots=shape.slots // 2)
        return shape

    def largest_need(self, work: Work) -> int:
        return self.memory(self.fitted_shape(work), work.scoring).total

    def shape_for(self, work: Work) -> WorkShape:
        shape = self.fitted_shape(work)
        if (need := self.memory(shape, work.scoring).total) > self.budget:
            raise DeviceError(
                f"a sequence of {work.longest} tokens needs {format_bytes(need)} on each device, but there is "
                f"{format_bytes(self.budget)} to spare. Use shorter sequences, or free some memory and load again."
            )
        return shape


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    shape: WorkShape
    memory: Memory
    step: StepTime
    seconds: float  # to give every sequence one more token

    @property
    def shortfall(self) -> int:
        return max(0, self.memory.total - self.plan.budget)


def rank_meshes(demand: Demand, devices: Sequence[Device], *, every_device: bool = False) -> list[Candidate]:
    """The choice first, then the others that fit from the fastest, then the rest from the nearest to fitting."""
    candidates = [_estimate(plan) for plan in _legal_plans(demand, devices, every_device)]
    candidates.sort(key=lambda each: (each.shortfall, each.seconds))
    best = candidates[0]
    as_good = (each for each in candidates if not each.shortfall and each.seconds <= _WORTH_MORE_DEVICES * best.seconds)
    choice = min(as_good, key=lambda each: each.plan.mesh.size, default=best)
    return [choice, *(each for each in candidates if each is not choice)]


def _estimate(plan: Plan) -> Candidate:
    work, mesh = plan.demand.work, plan.mesh
    shape, each_copy = plan.fitted_shape(work), -(-work.sequences // mesh.data)
    step = step_time(
        plan.demand.footprint,
        plan.speed,
        plan.platform,
        rows=min(shape.slots, each_copy),
        longest=work.longest,
        shards=mesh.model,
        local_devices=min(mesh.size, 8),
        across_hosts=plan.across_hosts,
    )
    return Candidate(plan, shape, plan.memory(shape, work.scoring), step, step.total * max(1, each_copy / shape.slots))


def _legal_plans(demand: Demand, devices: Sequence[Device], every_device: bool) -> Iterator[Plan]:
    count, asked = len(devices), demand.mesh
    if asked and (asked.size > count or (every_device and asked.size < count)):
        rule = "The processes of one run use all their devices" if every_device else "Use a smaller mesh"
        raise DeviceError(
            f"--mesh {asked} needs {asked.size} devices, but there are {count}. {rule}, or leave --mesh out. "
            f"--devices cpu:{asked.size} tries it on virtual devices."
        )
    by_host = sorted(devices, key=lambda device: (device.host, -device.free_bytes))
    hosts = [list(own) for _, own in groupby(by_host, key=lambda device: device.host)]
    speed = min(map(speed_of, {device.kind: device for device in devices}.values()), key=lambda each: each.memory_bytes)
    runtime = max(map(runtime_bytes, devices)) // (len(hosts[0]) if devices[0].platform == "cpu" else 1)
    # Past its head count a model gains little from more shards, as attention is then padding.
    widest = count if every_device else min(count, max(demand.footprint.spec.heads, len(hosts[0])))
    for width in [asked.model] if asked else range(1, widest + 1):
        inside, across = _copies(hosts, width), _copies([by_host], width)
        for data in [asked.data] if asked else _useful_copy_counts(demand, len(across), every_device):
            if every_device and data * width < count:
                continue
            copies = inside if data <= len(inside) else across
            budget = int(_USABLE_MEMORY * copies[data - 1][0])
            yield Plan(
                demand, MeshShape(data, width), copies, devices[0].platform, budget, runtime, speed, copies is across
            )


def _copies(hosts: list[list[Device]], width: int) -> list[_Group]:
    """Groups of `width` devices within a host, roomiest first."""
    groups = (own[start : start + width] for own in hosts for start in range(0, len(own) - width + 1, width))
    return sorted(((min(each.free_bytes for each in group), group) for group in groups), key=lambda copy: -copy[0])


def _useful_copy_counts(demand: Demand, most: int, every_device: bool) -> list[int]:
    """For each number of sequences on a copy, the fewest copies that give it."""
    if every_device:
        return [most]
    sequences = min(demand.work.sequences, demand.batch or demand.work.sequences)
    return sorted({-(-sequences // -(-sequences // data)) for data in range(1, min(most, sequences) + 1)})
