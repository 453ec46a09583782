"""An adapter's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from launcher.checkpoints.adapters.config import ADAPTER_CONFIG, AdapterConfig, read_adapter_config
from launcher.checkpoints.adapters.names import adapter_part
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import Folder
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, Option

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)


@dataclass(frozen=True)
class Adapter:
    config: AdapterConfig
    folders: tuple[Folder, ...]  # its own, then that of its run
    checkpoint: Checkpoint  # its own file, or a whole PeftModel's

    def __str__(self) -> str:
        return str(self.folders[0])

    @property
    def is_inside_base(self) -> bool:
        return self.checkpoint.name not in ADAPTER_WEIGHTS

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """The adapter's tensors by stored name."""
        tensors = adapter_part(self.checkpoint.tensors) if self.is_inside_base else self.checkpoint.tensors
        if not tensors:
            raise InputError(
                f"{self.config.path} describes an adapter, but {self.checkpoint} has none of its tensors. Put its "
                f"{ADAPTER_WEIGHTS[0]} there, or run full weights as they are with ",
                Option("adapter", "none"),
                ".",
            )
        return tensors

    def misfit(self, problem: str) -> InputError:
        return InputError(
            f"{self.checkpoint} does not fit the model: {problem}. Give the base that it was trained on as ",
            Option("config"),
            ", with ",
            Option("adapter", str(self)),
            ", or save the adapter again.",
        )


def holds_adapter(folder: Folder) -> bool:
    return folder.first_of(*ADAPTER_FILES) is not None


def open_adapter(folders: tuple[Folder, ...], inside: Checkpoint | None = None) -> Adapter:
    """The adapter in the first of the folders. Its tensors are in its own file, unless `inside` is given."""
    folder = folders[0]
    if not folder.first_of(ADAPTER_CONFIG):
        raise InputError(
            f"{folder} has an adapter's tensors but no {ADAPTER_CONFIG}, which alone says how to scale them. Put it "
            "there, or run full weights without the adapter with ",
            Option("adapter", "none"),
            ".",
        )
    config = read_adapter_config(folder.file(ADAPTER_CONFIG))
    if inside:
        return Adapter(config, folders, inside)
    name = folder.first_of(*ADAPTER_WEIGHTS)
    if name is None:
        raise InputError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}. Copy or download the adapter again.")
    return Adapter(config, folders, Checkpoint(folder, name))
