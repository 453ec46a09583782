"""Draws a plan."""

import difflib

from rich.console import Console
from rich.text import Text

from launcher.cli.console import printable
from launcher.devices.device import summarize
from launcher.legacy.mesh_tensorflow import Layout
from launcher.legacy.planning import Planning
from launcher.mesh.planner import Candidate
from launcher.util.sizes import format_bytes

_BAR_WIDTH, _MOST_BARS, _MOST_RIVALS = 30, 32, 3
_PARTS = {"weights": ("█", "blue"), "cache": ("▓", "cyan"), "activations": ("▒", "magenta"), "runtime": ("░", "white")}


def print_plan(planning: Planning) -> None:
    console, best = Console(soft_wrap=True, highlight=False), planning.candidates[0]
    plan, footprint = best.plan, best.plan.demand.footprint
    spec, idle = footprint.spec, len(planning.devices) - plan.mesh.size

    def row(label: str, *parts: str | tuple[str, str] | Text) -> None:
        console.print(Text.assemble((label.ljust(10), "bold"), *parts))

    row(
        "model",
        f"{spec.family}, {spec.layers} layers, {spec.heads} heads, {format_bytes(footprint.weights(1))} of weights",
    )
    row("work", f"a batch of {planning.batch}, up to {plan.demand.context} tokens each")
    row("devices", printable(summarize(planning.devices)))
    row(
        "mesh",
        (str(plan.mesh), "bold red" if best.shortfall else "bold green"),
        f", leaving {idle} idle" if idle else "",
    )
    console.print()
    for place, device in enumerate(plan.devices[:_MOST_BARS]):
        copy, shard = divmod(place, plan.mesh.model)
        edge = "─" if plan.mesh.model == 1 else "┌" if shard == 0 else "└" if shard == plan.mesh.model - 1 else "│"
        use = f" {format_bytes(best.memory.total)} of {format_bytes(device.free_bytes)}"
        name = f"{edge} model {shard:<3} {device.platform}:{device.index:<4}"
        row(f"  data {copy}" if shard == 0 else "", name, _bar(best, device.free_bytes), use)
    if plan.mesh.size > _MOST_BARS:
        row("", f"and {plan.mesh.size - _MOST_BARS} more that hold as much")
    legend = [Text.assemble(_PARTS[name], f" {name} {format_bytes(size)}") for name, size in vars(best.memory).items()]
    row("", Text("  ").join(legend))
    if plan.draft_model_bytes:
        row("", f"speculation may take {format_bytes(plan.draft_model_bytes)} more")
    if plan.platform != "cpu":
        row("", f"the host needs {format_bytes(footprint.host_peak_while_loading())} while loading")
    console.print()
    row("why", _reason(planning.candidates))
    for rival in _rivals(planning.candidates):
        row("", f"{rival.plan.mesh!s:<20} {_verdict(rival)}")
    if (original := planning.original) is None:
        return
    console.print()
    if isinstance(original, Layout):
        gpu_ids = f" --gpu_ids {' '.join(original.gpu_ids)}" if original.gpu_ids else ""
        row("original", f'mesh_shape "{original.mesh_shape}", layout "{original.layout}"{gpu_ids}')
        if objection := planning.own_mesh_objection():
            row("", f"the config as it is would fail on these devices: {printable(objection)}")
    else:
        row("original", f"cores_per_replica {original.cores_per_replica}, tpu_size {original.tpu_size}")
    for key, value in planning.corrections.items():
        row("", f"the config as it is would fail on these weights: {key} must be {value}")
    if refusal := planning.original_refusal():
        row("", (refusal, "red"))
    else:
        row("", f"it needs about {format_bytes(original.bytes_per_device)} a device")


def print_difference(before: str, after: str, *, to_stdout: bool) -> None:
    console = Console(stderr=not to_stdout, soft_wrap=True)
    for line in difflib.unified_diff(before.splitlines(), after.splitlines(), n=0, lineterm=""):
        if not line.startswith(("---", "+++", "@@")):
            console.print(Text(printable(line), "green" if line.startswith("+") else "red"))


def _bar(candidate: Candidate, free_bytes: int) -> Text:
    bar, held = Text(), 0
    for name, size in vars(candidate.memory).items():
        held += size
        character, colour = _PARTS[name]
        cells = max(1, round(_BAR_WIDTH * held / max(free_bytes, candidate.memory.total)))
        bar.append(character * (cells - len(bar)), "red" if candidate.shortfall else colour)
    bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")
    return bar


def _reason(candidates: list[Candidate]) -> str:
    best, fitting = candidates[0], sum(not each.shortfall for each in candidates)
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
        "memory bandwidth": best.step.reading,
        "arithmetic": best.step.arithmetic,
        "collectives": best.step.collectives,
    }
    return f"{rank}: {_verdict(best)}, most of it {max(limits, key=limits.__getitem__)}"


def _rivals(candidates: list[Candidate]) -> list[Candidate]:
    """The runners-up, and the nearest miss."""
    fitting, missing = ([each for each in candidates[1:] if bool(each.shortfall) == short] for short in (False, True))
    return fitting[:_MOST_RIVALS] + missing[:1]


def _verdict(candidate: Candidate) -> str:
    if candidate.shortfall:
        return f"{format_bytes(candidate.shortfall)} short on each device"
    return f"about {1000 * candidate.seconds:.3g} ms a step"
