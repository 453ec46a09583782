"""How long work tells of its progress, with no knowledge of who listens."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

Report = Callable[[float], None]  # takes the share of a stage that is done
Progress = Callable[[str], AbstractContextManager[Report]]  # takes the stage's name


def silently(_stage: str) -> AbstractContextManager[Report]:
    return contextlib.nullcontext(lambda _: None)
