"""Runs the named checks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.probe import check_jax
from launcher.doctor.result import Result, run_check
from launcher.doctor.table import MACHINE_CHECKS
from launcher.errors import InputError, brief, suggest

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight

_MODEL_NAMES = ("config", "checkpoint", "tokenizer", "fit")  # those of MODEL_CHECKS, which would import NumPy
CHECK_NAMES = (*MACHINE_CHECKS, "jax", *_MODEL_NAMES)


def require_known(names: Sequence[str], has_model: bool) -> None:
    for name in names:
        if name not in CHECK_NAMES:
            raise InputError(f"there is no check called {brief(name)}. {suggest(name, CHECK_NAMES)}")
        if name in _MODEL_NAMES and not has_model:
            raise InputError(f"the check {name} is about a model. Name one with --config.")


def examine(host: Host, preflight: "Preflight | None", names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    """The results of the named checks, or with no names of all that apply."""
    checks = {name: check for name, (check, _) in MACHINE_CHECKS.items()} | {"jax": check_jax}
    for name, check in checks.items():
        if name in names:
            yield name, run_check(check, host) or Result("ok", "does not apply to this machine")
        elif not names and (result := run_check(check, host)):
            yield name, result
    if preflight is not None:
        yield from _examine_model(host, preflight, names)


def _examine_model(host: Host, preflight: "Preflight", names: Sequence[str]) -> Iterator[tuple[str, Result]]:
    from launcher.doctor.model import MODEL_CHECKS

    reported: dict[str, str] = {}
    for name, check in MODEL_CHECKS.items():
        if (not names or name in names) and (result := run_check(check, preflight, host)):
            first = reported.setdefault(result.summary, name)
            yield name, result if first == name else replace(result, summary=f"cannot be checked until {first} passes")
