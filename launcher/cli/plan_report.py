"""Draws a plan."""

import difflib
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from launcher.cli.console import printable
from launcher.devices.device import summarize
from launcher.legacy.mesh_tensorflow import MtfLayout
from launcher.legacy.original_plan import OriginalPlan
from launcher.mesh.planner import Candidate
from launcher.preflight.planning import Planning
from launcher.util.sizes import format_bytes

_BAR_WIDTH = 30
_MOST_BARS = 32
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
            console.print(row)


def _row(label: str, *parts: str | tuple[str, str] | Text) -> Text:
    return Text.assemble((label.ljust(10), "bold"), *parts)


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
    yield _row("mesh", (str(plan.mesh), style), f", leaving {idle} idle" if idle else "")


def _memory_rows(best: Candidate) -> Iterator[Text]:
    """A bar for each device, and their legend."""
    plan = best.plan
    for place, device in enumerate(plan.devices[:_MOST_BARS]):
        replica, shard = divmod(place, plan.mesh.model)
        label = f"  data {replica}" if shard == 0 else ""
        name = f"{_bracket(shard, plan.mesh.model)} model {shard:<3} {device.platform}:{device.index:<4}"
        use = f" {format_bytes(best.memory.total)} of {format_bytes(device.free_bytes)}"
        yield _row(label, name, _bar(best, device.free_bytes), use)
    if plan.mesh.size > _MOST_BARS:
        yield _row("", f"and {plan.mesh.size - _MOST_BARS} more that hold as much")
    legend = [Text.assemble(_PARTS[name], f" {name} {format_bytes(size)}") for name, size in vars(best.memory).items()]
    yield _row("", Text("  ").join(legend))
    if plan.draft_model_bytes:
        yield _row("", f"speculation may take {format_bytes(plan.draft_model_bytes)} more")
    if plan.platform != "cpu":
        peak = plan.demand.footprint.host_peak_while_loading()
        yield _row("", f"the host needs {format_bytes(peak)} while loading")


def _bracket(shard: int, shards: int) -> str:
    """A shard's piece of the bracket that joins the devices of one replica."""
    if shards == 1:
        return "─"
    if shard == 0:
        return "┌"
    return "└" if shard == shards - 1 else "│"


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


def _bar(candidate: Candidate, free_bytes: int) -> Text:
    bar = Text()
    held = 0
    for name, size in vars(candidate.memory).items():
        held += size
        character, colour = _PARTS[name]
        cells = max(1, round(_BAR_WIDTH * held / max(free_bytes, candidate.memory.total)))
        bar.append(character * (cells - len(bar)), "red" if candidate.shortfall else colour)
    bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")
    return bar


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
