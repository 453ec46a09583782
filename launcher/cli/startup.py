"""Loads the model for a command."""

from typing import TYPE_CHECKING

from launcher.checks.preflight import Preflight
from launcher.cli.console import progress
from launcher.engine.startup import start_model

if TYPE_CHECKING:
    from launcher.engine.model import Model


def load_with_progress(preflight: Preflight, longest: int | None = None) -> "Model":
    plan = preflight.plan(longest)
    with progress("loading") as report:
        return start_model(preflight, plan, report)
