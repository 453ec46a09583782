"""Draws a plan."""

import difflib
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from launcher.cli.columns import hanging
from launcher.cli.console import printable
from launcher.devices.device import Device, by_kind, summarize
from launcher.legacy.mesh_tensorflow import MtfLayout
from launcher.legacy.original_plan import OriginalPlan
from launcher.mesh.memory import Memory
from launcher.mesh.planner import Candidate, Plan, usable_bytes
from launcher.preflight.planning import Planning
from launcher.util.sizes import ceil_div, format_bytes

_LABEL_WIDTH = 10
_BAR_WIDTH = 20
_LONGEST_EXCESS = 8
_MOST_BARS = 8
_MOST_RIVALS = 3
_PARTS = {"weights": ("█", "blue"), "cache": ("▓", "cyan"), "activations": ("▒", "magenta"), "runtime": ("░", "white")}


def print_plan(planning: Planning, original: OriginalPlan) -> None:
    console = Console(soft_wrap=True, highlight=False)
    sections = [_summary_rows(planning), _memory_rows(planning.best), _reason_rows(planning.candidates)]
    if original.mesh is not None:
        sections.append(_original_rows(original))
    for number, rows in enumerate(sections):
        if number:
            console.print()
        for row in rows:
            console.print(hanging(console, row, _LABEL_WIDTH))


def _row(label: str, *parts: str | tuple[str, str] | Text) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), *parts)


def _summary_rows(planning: Planning) -> Iterator[Text]:
    plan = planning.best.plan
    spec = plan.demand.footprint.spec
    weights = format_bytes(plan.demand.footprint.weights(1))
    yield _row("model", f"{spec.family}, {spec.layers} layers, {spec.heads} heads, {weights} of weights")
    if adapter := planning.preflight.adapter:
        yield _row("adapter", printable(str(adapter)))
    yield _row("work", f"a batch of {planning.batch}, up to {plan.demand.context} tokens each")
    yield _row("devices", printable(summarize(planning.devices)))
    style = "bold red" if planning.best.shortfall else "bold green"
    idle = len(planning.devices) - plan.mesh.size
    yield _row("mesh", (str(plan.mesh), style), f" ({_mesh_in_words(plan)})", f", leaving {idle} idle" if idle else "")
    if len(by_kind(planning.devices)) > 1:
        yield _row("", printable(f"on {summarize(plan.devices)}, since a mesh takes cards of one kind"))


def _mesh_in_words(plan: Plan) -> str:
    replicas = "one replica" if plan.mesh.data == 1 else f"{plan.mesh.data} replicas"
    if plan.mesh.model > 1:
        return f"{replicas}{',' if plan.mesh.data == 1 else ', each'} split over {plan.mesh.model} devices"
    return replicas


def _memory_rows(best: Candidate) -> Iterator[Text]:
    """One bar for the devices that have as much room as each other, the fullest first, and the bars' legend."""
    plan = best.plan
    alike: dict[str, list[Device]] = {}
    for device in sorted(plan.devices, key=lambda device: device.free_bytes):
        alike.setdefault(format_bytes(usable_bytes(device.free_bytes)), []).append(device)
    groups = list(alike.values())
    names = [_names(devices) for devices in groups[:_MOST_BARS]]
    for name, devices in zip(names, groups, strict=False):
        room = usable_bytes(devices[0].free_bytes)
        label = "memory" if devices is groups[0] else ""
        use = _use(best.memory.total, room, len(devices))
        yield _row(label, name.ljust(max(map(len, names)) + 2), _bar(best.memory, room), " ", use)
    if left_out := sum(map(len, groups[_MOST_BARS:])):
        yield _row("", f"and {left_out} more with more room")
    legend = [Text.assemble(_PARTS[name], f" {name} {format_bytes(size)}") for name, size in vars(best.memory).items()]
    for start in range(0, len(legend), 2):  # two to a row, which a narrow terminal holds
        yield _row("", Text("  ").join(legend[start : start + 2]))
    if plan.draft_model_bytes:
        yield _row("", f"speculation may take {format_bytes(plan.draft_model_bytes)} more")
    if plan.platform != "cpu":
        peak = plan.demand.footprint.host_peak_while_loading()
        yield _row("", f"the host needs {format_bytes(peak)} while loading")


def _names(devices: list[Device]) -> str:
    """Devices as gpu:0,2 or, for a longer run of numbers, as tpu:0 to tpu:7."""
    platform = devices[0].platform
    indices = sorted(device.index for device in devices)
    if len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1:
        return f"{platform}:{indices[0]} to {platform}:{indices[-1]}"
    return f"{platform}:{','.join(map(str, indices))}"


def _use(need: int, room: int, devices: int) -> Text:
    use = Text(f"{format_bytes(need)} of {format_bytes(room)}{' each' if devices > 1 else ''}")
    if need > room:
        use.append(f": {format_bytes(need - room)} over", "bold red")
    return use


def _reason_rows(candidates: list[Candidate]) -> Iterator[Text]:
    yield _row("why", _reason(candidates))
    for rival in _rivals(candidates):
        yield _row("", f"{rival.plan.mesh!s:<20} {_verdict(rival)}")


def _original_rows(original: OriginalPlan) -> Iterator[Text]:
    mesh = original.mesh
    assert mesh is not None
    if isinstance(mesh, MtfLayout):
        gpu_ids = f" --gpu_ids {' '.join(mesh.gpu_ids)}" if mesh.gpu_ids else ""
        yield _row("original", f'mesh_shape "{mesh.mesh_shape}", layout "{mesh.layout}"{gpu_ids}')
        if objection := original.own_mesh_objection():
            yield _row("", f"the config as it is would fail on these devices: {printable(objection)}")
    else:
        yield _row("original", f"cores_per_replica {mesh.cores_per_replica}, tpu_size {mesh.tpu_size}")
    for key, value in original.corrections.items():
        yield _row("", f"the config as it is would fail on these weights: {key} must be {value}")
    if refusal := original.refusal():
        yield _row("", (refusal, "red"))
    else:
        yield _row("", f"it needs about {format_bytes(mesh.bytes_per_device)} a device")


def print_difference(before: str, after: str, *, to_stdout: bool) -> None:
    console = Console(stderr=not to_stdout, soft_wrap=True)
    for line in difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm=""):
        if not line.startswith(("---", "+++", "@@")):
            console.print(Text(printable(line), "green" if line.startswith("+") else "red"))


def _bar(memory: Memory, room: int) -> Text:
    """A device's room between brackets, filled by the parts. What does not fit sticks out on the right."""
    cells = Text()
    held = 0
    for name, size in vars(memory).items():
        held += size
        character, colour = _PARTS[name]
        filled = min(_BAR_WIDTH, max(1, round(_BAR_WIDTH * held / max(room, 1))))
        cells.append(character * (filled - len(cells)), colour)
    cells.append("·" * (_BAR_WIDTH - len(cells)), "dim")
    excess = ceil_div(_BAR_WIDTH * max(0, memory.total - room), max(room, 1))
    return Text.assemble("[", cells, "]", ("!" * min(excess, _LONGEST_EXCESS), "bold red"))


def _reason(candidates: list[Candidate]) -> str:
    """The sentence that says why the first candidate was chosen."""
    best = candidates[0]
    fitting = sum(not each.shortfall for each in candidates)
    if not fitting:
        return f"nothing fits, and this comes nearest: {_verdict(best)}"
    if len(candidates) == 1:
        rank = "it was asked for" if best.plan.demand.mesh else "it is the only mesh"
    elif fitting == 1:
        rank = "it is the only mesh that fits"
    elif best.seconds <= candidates[1].seconds:
        rank = f"it is the fastest of the {fitting} meshes that fit"
    else:
        rank = "it is within 5% of the fastest, on fewer devices"
    limits = {
        "memory bandwidth": best.step.memory_traffic,
        "arithmetic": best.step.arithmetic,
        "collectives": best.step.collectives,
    }
    bottleneck = max(limits, key=lambda name: limits[name])
    return f"{rank}: {_verdict(best)}, most of it {bottleneck}"


def _rivals(candidates: list[Candidate]) -> list[Candidate]:
    """The runners-up, and the nearest miss."""
    fitting = [each for each in candidates[1:] if not each.shortfall]
    missing = [each for each in candidates[1:] if each.shortfall]
    return fitting[:_MOST_RIVALS] + missing[:1]


def _verdict(candidate: Candidate) -> str:
    if candidate.shortfall:
        return f"{format_bytes(candidate.shortfall)} short on each device"
    return f"about {1000 * candidate.seconds:.3g} ms a step"
