"""Runs GPT-Neo, GPT-J and GPT-2 checkpoints on whatever devices the machine has. See docs/python.md."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launcher.errors import DeviceError, InputError, LaunchError

if TYPE_CHECKING:
    from launcher.engine.model import Model
    from launcher.model.flax.module import CausalLM
    from launcher.options import ModelOptions

__all__ = ["DeviceError", "InputError", "LaunchError", "load", "load_flax"]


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
    with _loading():
        from launcher.engine.startup import start_model
        from launcher.options import RunOptions
        from launcher.preflight.admission import check_devices
        from launcher.preflight.stages import Preflight

        preflight = Preflight(
            _model_options(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
            RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
        )
        check_devices(preflight)
        return start_model(preflight)


def load_flax(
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
) -> tuple["CausalLM", dict[str, Any]]:
    """A model as a `flax.linen` module, and its variables on the planned mesh. The options are those of `load`."""
    with _loading():
        # This imports JAX, which so keeps its own settings: ours suit only the engine.
        from launcher.engine.flax_startup import start_flax
        from launcher.options import RunOptions
        from launcher.preflight.admission import check_devices
        from launcher.preflight.purposes import FlaxPreflight

        preflight = FlaxPreflight(
            _model_options(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
            RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
        )
        check_devices(preflight)
        return start_flax(preflight)


@contextlib.contextmanager
def _loading() -> Iterator[None]:
    from launcher.devices.memory_cap import shortage_explained
    from launcher.runtime.lifetime import RUNTIME
    from launcher.util.interrupts import orderly_interrupts

    with RUNTIME.loading(), orderly_interrupts(), shortage_explained():
        yield


def _model_options(*values: Any) -> "ModelOptions":
    """The options from their values in order, with paths as text."""
    from launcher.options import ModelOptions

    as_text: list[Any] = [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
    return ModelOptions(*as_text)
