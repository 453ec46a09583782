"""Runs GPT-Neo, GPT-J and GPT-2 checkpoints on whatever devices the machine has. See docs/python.md."""

import os
from typing import TYPE_CHECKING

from launcher.errors import DeviceError, InputError, LaunchError

if TYPE_CHECKING:
    from launcher.engine.model import Model

__all__ = ["DeviceError", "InputError", "LaunchError", "load"]


def load(
    config: str | os.PathLike[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    step: int | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    generation_config: str = "auto",
    precision: str = "auto",
    devices: str = "auto",
    mesh: str | None = None,
    batch: int | None = None,
    context: int | None = None,
    wait: float = 0,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
) -> "Model":
    """Checks and loads a model. The options are those of `launch predict`."""
    from launcher.devices.memory_cap import shortage_explained
    from launcher.runtime.lifetime import RUNTIME
    from launcher.util.interrupts import orderly_interrupts

    with RUNTIME.loading(), orderly_interrupts(), shortage_explained():
        from launcher.engine.startup import start_model
        from launcher.options import ModelOptions, RunOptions
        from launcher.preflight.admission import check_devices
        from launcher.preflight.stages import Preflight

        paths = (checkpoint, tokenizer, adapter)
        weights, tokens, adapter = (None if path is None else os.fspath(path) for path in paths)
        preflight = Preflight(
            ModelOptions(os.fspath(config), weights, step, revision, tokens, adapter, generation_config),
            RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
        )
        check_devices(preflight)
        return start_model(preflight)
