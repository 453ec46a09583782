"""Which model to load and where to run it, checked once for the command line and for Python alike."""

import re
from dataclasses import dataclass
from numbers import Integral, Real

from launcher.errors import Given, InputError
from launcher.storage import PRECISIONS
from launcher.util.validation import require_number

_MOST_PROCESSES = 4096


@dataclass(frozen=True)
class ModelOptions:
    config: str
    checkpoint: str | None = None
    step: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    adapter: str | None = None
    generation_config: str = "auto"

    def __post_init__(self) -> None:
        if self.generation_config not in ("auto", "none"):
            raise InputError(Given("generation_config", self.generation_config), ", but it must be auto or none.")


@dataclass(frozen=True)
class RunOptions:
    precision: str = "auto"
    devices: str = "auto"
    mesh: str | None = None
    batch: int | None = None
    context: int | None = None
    wait: float = 0  # seconds, for a busy accelerator
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(
                Given("precision", self.precision), f", which is not available. Use one of: {', '.join(PRECISIONS)}."
            )
        self._check_processes()
        require_number("wait", self.wait, Real, 0)
        if self.batch is not None:
            require_number("batch", self.batch, Integral, 1, 4096)
        if self.context is not None:
            require_number("context", self.context, Integral, 1)

    def _check_processes(self) -> None:
        """Checks those that are given. A launcher's settings may give the others."""
        if self.processes is not None:
            require_number("processes", self.processes, Integral, 1, _MOST_PROCESSES)
        if self.process_id is not None:
            require_number("process_id", self.process_id, Integral, 0, (self.processes or _MOST_PROCESSES) - 1)
        if self.coordinator is None:
            return
        address = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", self.coordinator)
        if not (address and 0 < int(address[2]) < 65536):
            raise InputError(Given("coordinator", self.coordinator), ", but it must be process 0's HOST:PORT.")
