"""PEFT adapters. They are not applied, so a run that has one is refused, lest its base pass for the fine-tune."""

from collections.abc import Iterable

from launcher.checkpoints.folders import Folder
from launcher.errors import InputError, Option

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def refuse_adapters(folders: Iterable[Folder]) -> None:
    for folder in folders:
        if name := folder.first_of(*ADAPTER_FILES):
            raise InputError(
                f"{folder} holds a PEFT adapter ({name}), such as a LoRA, which launch does not apply. Merge it into "
                "its base with peft's merge_and_unload, and save that in a folder of its own. To run full weights "
                "without the adapter, or ones that already include it, add ",
                Option("adapter", "none"),
                ".",
            )
