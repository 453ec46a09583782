"""What gpt-neo's `main.py --predict` makes of its flags and config, and the predictions file that it writes."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.errors import InputError, brief
from launcher.mesh.shapes import Work
from launcher.preflight.stages import Preflight
from launcher.sampling_params import SamplingParams
from launcher.util.atomic_write import atomic_write

log = logging.getLogger(__name__)


def named_config(model: str) -> str:
    """The config that --model names. The original looks in ./configs first."""
    in_configs = f"configs/{model}.json"
    return in_configs if os.path.isfile(in_configs) else model


def requested_devices(gpu_ids: list[str], tpu: str | None) -> str:
    """Our `devices` option for the original's --gpu_ids and --tpu."""
    if tpu:
        return "tpu"
    if not gpu_ids:
        return "auto"
    request = DeviceRequest.from_tensorflow(gpu_ids)
    if request is None:
        given = brief(" ".join(gpu_ids))
        raise InputError(f"--gpu_ids is {given}. Name devices as in device:GPU:0, with spaces between.")
    if request.gpu_indices is None:
        return "cpu"
    if not Host().accelerators:  # every recipe for the original says device:GPU:0, and it took the CPU too
        log.warning("this machine has no GPU: running on the CPU")
        return "cpu"
    return f"gpu:{','.join(map(str, request.gpu_indices))}"


@dataclass(frozen=True)
class Prediction:
    """The samples that the original would draw for one prompt."""

    preflight: Preflight
    prompt: list[int]
    samples: int
    max_new_tokens: int
    entmax: bool
    echoes_prompt: bool  # whether each sample in the file starts with the prompt

    @classmethod
    def of(cls, preflight: Preflight, text: str, entmax: bool) -> "Prediction":
        """The prediction that a config asks for. Empty text starts a new document."""
        preflight.vocabulary.require_tokenizer("the predictions file")
        fields = preflight.config.fields
        prompt = preflight.input_processor(SamplingParams(truncate=True)).encode(text)
        room = preflight.context - len(prompt)
        max_new_tokens = min(room, fields.integer("predict_max_steps", room))
        echoes_prompt = not fields.flag("remove_partial_sequences", False) and bool(text)
        return cls(preflight, prompt, preflight.config.batch, max_new_tokens, entmax, echoes_prompt)

    @property
    def work(self) -> Work:
        return Work(self.samples, len(self.prompt) + self.max_new_tokens)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `generate`."""
        options: dict[str, Any] = {"max_new_tokens": self.max_new_tokens, "samples": self.samples}
        if self.entmax:
            options |= {"entmax": True, "temperature": 1}
        return options

    def output_path(self, sacred_id: str) -> Path:
        step = self.preflight.source.checkpoint.step or 0
        return Path(f"predictions_{sacred_id}_{step}.txt")

    def report(self, completions: Iterable[list[int]]) -> str:
        """The text of the predictions file, given each sample's new tokens."""
        tokenizer = self.preflight.vocabulary.require_tokenizer("the predictions file")
        start = self.prompt if self.echoes_prompt else []
        rule = "=" * 40
        sections = []
        for index, tokens in enumerate(completions):
            text = tokenizer.decode(start + tokens, skip_special_tokens=False)
            sections.append(f"{rule} SAMPLE {index} {rule}\n{text}\n{rule}{rule}\n")
        return "".join(sections)


def write_predictions(path: Path, report: str) -> None:
    """Writes the predictions file. An earlier one, which the original would overwrite, is kept as NAME.~N~."""
    if path.exists():
        number = 1
        while os.path.lexists(f"{path}.~{number}~"):
            number += 1
        kept = path.rename(f"{path}.~{number}~")
        log.warning("kept the earlier %s as %s", path, kept)
    with atomic_write(path, overwrite=False) as temporary:
        temporary.write_text(report, "utf-8")
