"""`launch doctor`."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from launcher.cli import options as shared
from launcher.cli.console import log, printable
from launcher.errors import InputError
from launcher.options import ModelOptions, RunOptions

if TYPE_CHECKING:
    from launcher.devices.host import Host
    from launcher.doctor.result import Result
    from launcher.preflight.stages import Preflight

_MARKS = {"ok": ("✓", "green"), "warn": ("!", "yellow"), "fail": ("✗", "red")}
_NAME_WIDTH = 15


def doctor(
    checks: Annotated[
        list[str] | None, Argument(metavar="[CHECK]...", help="Run only these, such as tpu-lock.")
    ] = None,
    config: Annotated[str | None, shared.CONFIG] = None,
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    as_json: Annotated[bool, shared.output_option("--json", help="Print the devices and the results as JSON.")] = False,
    fix: Annotated[bool, Option("--fix", help="Remove a leftover TPU lock file. Never ends a process.")] = False,
    verbose: shared.Verbose = False,
) -> None:
    """Say what is wrong with this machine or a model, and how to fix it."""
    from launcher.devices.host import Host
    from launcher.devices.sysroot import sysroot
    from launcher.devices.tpu_lock import lock_path, remove_leftover
    from launcher.doctor.examine import examine, require_known

    model = None
    if config is not None:
        model = ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config)
    elif any(value is not None for value in (checkpoint, step, revision, tokenizer, adapter)):
        raise InputError("--checkpoint, --step, --revision, --tokenizer and --adapter belong to a model. Add --config.")
    names = checks or []
    require_known(names, has_model=model is not None)
    sysroot()  # a wrong one is bad input, not a finding of every check
    may_fix_lock = fix and (not names or "tpu-lock" in names)
    if may_fix_lock and remove_leftover():
        log.info("removed the leftover %s", lock_path())
    host = Host()
    preflight = None if model is None else _preflight(model)
    results = examine(host, preflight, names)
    statuses = _print_json(host, results) if as_json else _print_report(results)
    sys.exit(1 if statuses["fail"] else 0)


def _preflight(model: ModelOptions) -> "Preflight":
    from launcher.preflight.stages import Preflight  # it imports NumPy, which the checks of a machine do without

    return Preflight(model, RunOptions())


def _print_json(host: "Host", results: Iterable[tuple[str, "Result"]]) -> Counter[str]:
    checks = [
        {"name": name, "status": result.status, "summary": result.summary, "fix": result.fix, **result.facts}
        for name, result in results
    ]
    try:
        found = host.devices
    except Exception:  # the check that reads the same thing reports it
        found = ()
    devices = [{"platform": each.platform, "kind": each.kind, "memory_bytes": each.memory_bytes} for each in found]
    print(json.dumps({"devices": devices, "checks": checks}, indent=2))
    return Counter(check["status"] for check in checks)


def _print_report(results: Iterable[tuple[str, "Result"]]) -> Counter[str]:
    """Prints each result as it comes, and returns the count of each status."""
    from rich.console import Console
    from rich.text import Text

    from launcher.cli.columns import hanging

    console = Console(soft_wrap=True)  # the terminal wraps a long fix, so that it can be copied whole
    statuses = Counter[str]()
    indent = " " * (_NAME_WIDTH + 4)
    for name, result in results:
        statuses[result.status] += 1
        mark, colour = _MARKS[result.status]
        headline, *details = printable(result.summary).split("\n")
        row = Text.assemble((f"[{mark}] ", colour), (name.ljust(_NAME_WIDTH), "bold"), headline)
        console.print(hanging(console, row, len(indent)))
        for detail in details:
            console.print(hanging(console, Text.assemble(indent, ("• ", colour), detail), len(indent) + 2))
        if result.fix:
            console.print(Text.assemble(indent, ("fix: ", colour), (printable(result.fix), "cyan")))
    tally = f"{statuses['fail']} failed, {statuses['warn']} with a warning, {statuses['ok']} fine."
    if statuses["fail"]:
        console.print(Text(f"\n{tally}", "red"))
    elif statuses["warn"]:
        console.print(Text(f"\n{tally}", "yellow"))
    else:
        console.print(Text("\nNo problems found.", "green"))
    return statuses
