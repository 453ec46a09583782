"""Chooses a mesh for the devices at hand, and how much work fits on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from launcher.devices.device import Device
from launcher.errors import DeviceError
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import format_bytes, weight_bytes, working_bytes
from launcher.mesh.shapes import WorkShape
from launcher.spec import ModelSpec

# Sequences at once. Past these a step is bound by arithmetic, and a larger batch only takes memory.
_DEFAULT_BATCH = {"cpu": 16, "gpu": 64, "tpu": 64}
_USABLE_MEMORY = 0.9  # the rest is for the runtime and for what the estimate misses


@dataclass(frozen=True)
class Plan:
    spec: ModelSpec
    devices: tuple[Device, ...]  # those that the mesh uses, in its order
    mesh: MeshShape
    batch: int  # the most sequences in flight, over all copies of the model
    context: int
    longest: int  # the most tokens that a sequence is expected to reach
    weight_bytes: int  # on each device

    @property
    def budget(self) -> int:
        return int(_USABLE_MEMORY * min(device.free_bytes for device in self.devices))

    def bytes_per_device(self, shape: WorkShape) -> int:
        return self.weight_bytes + working_bytes(self.spec, shape, self.mesh.model)

    def smallest_need(self, longest: int) -> int:
        return self.bytes_per_device(WorkShape.for_work(1, 1, longest, self.context))

    def largest_need(self) -> int:
        """With the whole batch at its longest, or as much of that as fits."""
        shape = WorkShape.for_work(self.batch, -(-self.batch // self.mesh.data), self.longest, self.context)
        return min(self.budget, self.bytes_per_device(shape))

    def require_room(self, longest: int) -> None:
        """Raises unless one sequence of this length fits."""
        if (need := self.smallest_need(longest)) > self.budget:
            other = "" if self.devices[0].platform == "cpu" else ", or --devices cpu"
            raise DeviceError(
                f"the model needs {format_bytes(need)} on each device of the mesh {self.mesh} "
                f"({format_bytes(self.weight_bytes)} of it weights), but {self.devices[0].kind} has "
                f"{format_bytes(self.budget)} to spare. Free some memory, or use shorter sequences or more "
                f"devices{other}."
            )

    def shape_for(self, sequences: int, longest: int) -> WorkShape:
        """The step of the ladder for this work, with fewer slots if memory is short."""
        self.require_room(longest)
        copies = self.mesh.data
        shape = WorkShape.for_work(-(-sequences // copies), -(-self.batch // copies), longest, self.context)
        while self.bytes_per_device(shape) > self.budget:
            shape = replace(shape, slots=shape.slots // 2)
        return shape


def make_plan(
    spec: ModelSpec,
    item_bytes: Mapping[str, int],
    devices: Sequence[Device],
    *,
    mesh: MeshShape | None,
    batch: int | None,
    context: int,
    longest: int | None,
) -> Plan:
    """Takes `mesh` if given. Otherwise uses every device, splitting the model as far as its heads divide evenly,
    or further if that does not fit. `longest` is None if the work is not yet known."""
    count = len(devices)
    if mesh is not None and mesh.size > count:
        raise DeviceError(
            f"--mesh {mesh} needs {mesh.size} devices, but there are {count}. Use a smaller mesh, leave --mesh "
            f"out, or try it on virtual devices with --devices cpu:{mesh.size}."
        )
    widths = [width for width in range(1, count + 1) if count % width == 0]
    even = max(width for width in widths if spec.heads % width == 0)
    for candidate in [mesh] if mesh else [MeshShape(count // width, width) for width in widths if width >= even]:
        plan = Plan(
            spec,
            tuple(devices[: candidate.size]),
            candidate,
            batch or _DEFAULT_BATCH[devices[0].platform] * candidate.data,
            context,
            longest or context,
            weight_bytes(spec, item_bytes, candidate.model),
        )
        if plan.smallest_need(plan.longest) <= plan.budget:
            break
    plan.require_room(longest or 1)
    return plan
