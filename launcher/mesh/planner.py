"""Lists the legal meshes, and takes the fastest that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from launcher.devices.catalogue import Speed, speed_of
from launcher.devices.device import Device, Platform, by_kind, summarize
from launcher.devices.tpu import is_box
from launcher.errors import DeviceError, Option, Part
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint, Memory, runtime_bytes
from launcher.mesh.shapes import ACCELERATOR_PREFILL_ROWS, FEWEST_PREFILL_ROWS, PREFILL_ROWS, Work, WorkShape
from launcher.mesh.timing import StepTime, step_time
from launcher.storage import INT4, INT8
from launcher.util.sizes import ceil_div, format_bytes

# Sequences at once on each replica. Past these, a step is bound by arithmetic.
_DEFAULT_MAX_SEQS = {"cpu": 16, "gpu": 64, "tpu": 64}
_USABLE_MEMORY = 0.95  # the rest is for what the estimate misses
_WORTH_MORE_DEVICES = 1.05  # the estimate cannot tell smaller gains
# Bytes of weights. Fewer stay in the processor's caches, or take less than a dispatch.
_WORTH_A_DRAFT_MODEL = 100_000_000
_OR_PLANNED: tuple[Part, ...] = ("Use another mesh, or leave ", Option("mesh"), " out.")


@dataclass(frozen=True)
class Replica:
    """The devices that hold the model once, a shard on each."""

    devices: list[Device]
    free_bytes: int  # on the fullest of them


@dataclass(frozen=True)
class Demand:
    """A model, its work, and the user's limits: all that a mesh is chosen for."""

    footprint: Footprint
    work: Work
    context: int
    batch: int | None = None  # the most sequences in flight, over all replicas
    mesh: MeshShape | None = None
    whole_batch: bool = False  # if not, a run makes do with as many sequences as fit
    stored_type: str = "float32"  # of the checkpoint's matrices


@dataclass(frozen=True)
class Plan:
    """A demand laid on one mesh of particular devices."""

    demand: Demand
    mesh: MeshShape
    replicas: Sequence[Replica] = field(repr=False)  # roomiest first; the mesh takes `mesh.data` of them
    platform: Platform
    budget: int  # bytes, on its fullest device
    runtime_bytes: int
    speed: Speed
    across_hosts: bool  # whether a replica spans hosts

    @property
    def devices(self) -> tuple[Device, ...]:
        used = self.replicas[: self.mesh.data]
        return tuple(device for replica in used for device in replica.devices)

    def memory(self, shape: WorkShape, scoring: bool) -> Memory:
        return self.demand.footprint.memory(shape, self.mesh.model, self.platform, scoring, self.runtime_bytes)

    @cached_property
    def draft_model_bytes(self) -> int:
        """The bytes set aside for speculation's draft model, or 0 if it would take over half of what is left."""
        work = self.demand.work
        wanted = self._worthwhile_draft_bytes() if self.platform == "cpu" else 0
        if not wanted:
            return 0
        shape = self._shape_within(work, self.budget)
        left = self.budget - self.memory(shape, work.scoring).total
        return wanted if 2 * wanted <= left else 0

    def _worthwhile_draft_bytes(self) -> int:
        """The size of a draft model, or 0 if it would spare a step too little reading."""
        footprint = self.demand.footprint
        shards = self.mesh.model
        spec = footprint.spec
        if footprint.precision == "int4":
            return 0
        if footprint.precision == "int8":  # only the layers are copied
            weights = footprint.layer_weights(shards)
            spared = weights * (INT8.bytes_per_weight - INT4.bytes_per_weight)
            return int(weights * INT4.bytes_per_weight) if spared >= _WORTH_A_DRAFT_MODEL else 0
        only_looked_up = 0 if spec.tied_head else 2 * spec.width * spec.vocab_size // shards  # in 16 bits, at least
        read_in_a_step = footprint.weights(shards) - only_looked_up
        return footprint.as_int8.weights(shards) if read_in_a_step >= _WORTH_A_DRAFT_MODEL else 0

    def fitted_shape(self, work: Work) -> WorkShape:
        """The step of the ladder for this work, made smaller if memory is short. Even the least may not fit."""
        return self._shape_within(work, self.budget - self.draft_model_bytes)

    def _shape_within(self, work: Work, budget: int) -> WorkShape:
        demand = self.demand
        most_seqs = ceil_div(demand.batch, self.mesh.data) if demand.batch else _DEFAULT_MAX_SEQS[self.platform]
        per_replica = ceil_div(work.sequences, self.mesh.data) * work.beams  # a search's beams share one replica
        prefill_rows = PREFILL_ROWS if self.platform == "cpu" else ACCELERATOR_PREFILL_ROWS
        shape = WorkShape.for_work(per_replica, most_seqs, work.longest, demand.context, prefill_rows)
        while (memory := self.memory(shape, work.scoring)).total > budget:
            smaller = self._smaller(shape, memory)
            if smaller is None:
                break
            shape = smaller
        return shape

    def _smaller(self, shape: WorkShape, memory: Memory) -> WorkShape | None:
        """The next shape to try when memory is short, or None. Sizes halve, so that runs share compiled programs."""
        fewest_rows = max(PREFILL_ROWS, 2 * shape.max_seqs)
        has_spare_rows = shape.prefill_rows > fewest_rows
        has_spare_pages = shape.pages > shape.pages_per_seq and not self.demand.whole_batch
        if has_spare_rows and (4 * memory.activations > memory.cache or not has_spare_pages):
            return replace(shape, prefill_rows=max(shape.prefill_rows // 2, fewest_rows))
        if has_spare_pages:
            pages = max(shape.pages // 2, shape.pages_per_seq)
            return replace(shape, pages=pages, max_seqs=min(shape.max_seqs, pages))
        if shape.max_seqs > 1 and not self.demand.whole_batch:
            return replace(shape, max_seqs=shape.max_seqs // 2)
        if self.platform != "cpu" and shape.prefill_rows // 2 >= max(FEWEST_PREFILL_ROWS, 2 * shape.max_seqs):
            return replace(shape, prefill_rows=shape.prefill_rows // 2)  # the last resort, since prefill is then slow
        return None

    def largest_need(self, work: Work) -> int:
        return self.memory(self.fitted_shape(work), work.scoring).total

    def shape_for(self, work: Work) -> WorkShape:
        """The fitted shape for this work. Raises DeviceError if even that does not fit."""
        shape = self.fitted_shape(work)
        need = self.memory(shape, work.scoring).total
        if need > self.budget:
            raise DeviceError(
                f"a sequence of {work.longest} tokens needs {format_bytes(need)} on each device, but there is "
                f"{format_bytes(self.budget)} to spare. Use shorter sequences, or free some memory and load again."
            )
        return shape


@dataclass(frozen=True)
class Candidate:
    """A plan, with the estimates that rank it."""

    plan: Plan
    shape: WorkShape
    memory: Memory
    step: StepTime
    seconds: float  # to give every sequence one more token

    @property
    def shortfall(self) -> int:
        return max(0, self.memory.total - self.plan.budget)


def rank_meshes(demand: Demand, devices: Sequence[Device], *, every_device: bool = False) -> list[Candidate]:
    """The legal meshes: the choice, the others that fit from the fastest, and the rest from the nearest miss."""
    candidates = [_estimate(plan) for plan in _legal_plans(demand, devices, every_device)]
    candidates.sort(key=lambda each: (each.shortfall, each.seconds))
    best = candidates[0]
    as_good = (each for each in candidates if not each.shortfall and each.seconds <= _WORTH_MORE_DEVICES * best.seconds)
    choice = min(as_good, key=lambda each: each.plan.mesh.size, default=best)
    return [choice, *(each for each in candidates if each is not choice)]


def _estimate(plan: Plan) -> Candidate:
    work = plan.demand.work
    shape = plan.fitted_shape(work)
    per_replica = ceil_div(work.sequences, plan.mesh.data)
    at_once = shape.sequences_at_once(work.longest)
    step = step_time(
        plan.demand.footprint,
        plan.speed,
        plan.platform,
        rows=min(at_once, per_replica),
        longest=work.longest,
        stored_type=plan.demand.stored_type,
        shards=plan.mesh.model,
        local_devices=min(plan.mesh.size, 8),
        across_hosts=plan.across_hosts,
    )
    steps = max(1, per_replica / at_once)
    return Candidate(plan, shape, plan.memory(shape, work.scoring), step, step.total * steps)


def _legal_plans(demand: Demand, devices: Sequence[Device], every_device: bool) -> Iterator[Plan]:
    groups = [devices]
    if devices[0].platform == "gpu" and not every_device:  # processes are dealt like cards when they join
        groups = list(by_kind(devices).values())
    if asked := demand.mesh:
        _require_devices(asked, devices, every_device)
        groups = [group for group in groups if len(group) >= asked.size]
        if not groups:
            rule = f" needs {asked.size} cards of one kind, since XLA runs a program on only one"
            raise DeviceError(Option("mesh", str(asked)), f"{rule}, but these are {summarize(devices)}. ", *_OR_PLANNED)
    for group in groups:
        yield from _plans_on(demand, group, every_device)


def _plans_on(demand: Demand, devices: Sequence[Device], every_device: bool) -> Iterator[Plan]:
    """The legal plans on devices that can all share a mesh."""
    count = len(devices)
    asked = demand.mesh
    platform = devices[0].platform
    by_host = sorted(devices, key=lambda device: (device.host, -device.free_bytes))
    hosts = [list(own) for _, own in groupby(by_host, key=lambda device: device.host)]
    speed = _slowest_speed(devices)
    runtime = max(runtime_bytes(device) for device in devices)
    if platform == "cpu":  # a host's virtual devices share one runtime
        runtime //= len(hosts[0])
    # Past its head count a model gains little from more shards, as attention is then padding.
    widest = count if every_device else min(count, max(demand.footprint.spec.heads, len(hosts[0])))
    widths = [asked.model] if asked else _linked_widths(platform, count, widest)
    for width in widths:
        within_hosts = _replicas(hosts, width)
        anywhere = _replicas([by_host], width)
        legal = [data for data in range(1, len(anywhere) + 1) if _is_legal(data * width, devices, every_device)]
        for data in [asked.data] if asked else _useful_replica_counts(demand, legal):
            across_hosts = data > len(within_hosts)
            replicas = anywhere if across_hosts else within_hosts
            budget = usable_bytes(replicas[data - 1].free_bytes)
            yield Plan(demand, MeshShape(data, width), replicas, platform, budget, runtime, speed, across_hosts)


def usable_bytes(free_bytes: int) -> int:
    """The part of a device's free memory that a plan may count on."""
    return int(_USABLE_MEMORY * free_bytes)


def _is_legal(size: int, devices: Sequence[Device], every_device: bool) -> bool:
    """Whether a mesh may take so many of these devices."""
    if every_device:
        return size == len(devices)
    return devices[0].platform != "tpu" or is_box(size, len(devices))


def _linked_widths(platform: Platform, count: int, widest: int) -> list[int]:
    """The sizes of a model axis whose devices are all linked, with no other device between them.

    A TPU's chips are linked only to their neighbours in a grid, whose boxes of 2, 4, 8, ... devices tile the slice.
    Cards reach each other through a switch.
    """
    widths = range(1, widest + 1)
    if platform != "tpu":
        return list(widths)
    return [width for width in widths if width.bit_count() == 1 and count % width == 0]


def _require_devices(mesh: MeshShape, devices: Sequence[Device], every_device: bool) -> None:
    """Refuses a mesh that the user asked for, if these devices cannot make it."""
    count = len(devices)
    if mesh.size > count or (every_device and mesh.size < count):
        rule = "The processes of one run use all their devices" if every_device else "Use a smaller mesh"
        raise DeviceError(
            Option("mesh", str(mesh)),
            f" needs {mesh.size} devices, but there are {count}. {rule}, or leave ",
            Option("mesh"),
            " out. ",
            Option("devices", f"cpu:{mesh.size}"),
            " tries it on virtual devices.",
        )
    if not _is_legal(mesh.size, devices, every_device):
        rule = "JAX needs a box of the chips' grid: 1, 2, 4, 8, ... devices, or all"
        raise DeviceError(
            Option("mesh", str(mesh)), f" takes {mesh.size} of the TPU's {count} devices, but {rule}. ", *_OR_PLANNED
        )


def _slowest_speed(devices: Sequence[Device]) -> Speed:
    one_of_each_kind = {device.kind: device for device in devices}
    speeds = [speed_of(device) for device in one_of_each_kind.values()]
    return min(speeds, key=lambda speed: speed.memory_bytes)


def _replicas(hosts: list[list[Device]], width: int) -> list[Replica]:
    """The replicas of `width` devices that each lie within a host, roomiest first."""
    replicas = []
    for own in hosts:
        for start in range(0, len(own) - width + 1, width):
            devices = own[start : start + width]
            replicas.append(Replica(devices, min(device.free_bytes for device in devices)))
    return sorted(replicas, key=lambda replica: -replica.free_bytes)


def _useful_replica_counts(demand: Demand, legal: list[int]) -> list[int]:
    """Of the legal numbers of replicas, the fewest that give each possible number of sequences on a replica."""
    sequences = demand.work.sequences
    if demand.batch:
        sequences = min(sequences, demand.batch)
    fewest_by_load: dict[int, int] = {}
    for data in legal:
        fewest_by_load.setdefault(ceil_div(sequences, data), data)
    return list(fewest_by_load.values())
