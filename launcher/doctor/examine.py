"""Runs the named checks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.result import Check, Result
from launcher.doctor.table import CHECKS
from launcher.errors import InputError, brief, suggest

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def require_known(names: Sequence[str], has_model: bool) -> None:
    by_name = {check.name: check for check in CHECKS}
    for name in names:
        if name not in by_name:
            raise InputError(f"there is no check called {brief(name)}. {suggest(name, by_name)}")
        if by_name[name].about == "model" and not has_model:
            raise InputError(f"the check {name} is about a model. Name one with --config.")


def examine(host: Host, preflight: "Preflight | None", names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    """The results of the named checks, or with no names of all that apply."""
    chosen = [check for check in CHECKS if not names or check.name in names]
    for check in chosen:
        if check.about == "model" or not (names or check.runs_unasked(host)):
            continue
        if result := check.run(host):
            yield check.name, result
        elif names:
            yield check.name, Result("ok", "does not apply to this machine")
    if preflight is not None:
        yield from _examine_model(host, preflight, [check for check in chosen if check.about == "model"])


def _examine_model(host: Host, preflight: "Preflight", checks: list[Check]) -> Iterator[tuple[str, Result]]:
    """The results of a model's checks. A fault that stops several of them is told once."""
    first_to_report: dict[str, str] = {}
    for check in checks:
        result = check.run(preflight, host)
        if result is None:
            continue
        first = first_to_report.setdefault(result.summary, check.name)
        if first != check.name:
            result = replace(result, summary=f"cannot be checked until {first} passes")
        yield check.name, result
