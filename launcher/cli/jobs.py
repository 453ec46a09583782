"""The completions that a run must make. Every prompt is checked before any is run."""

import hashlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.cli.console import log
from launcher.cli.prompt_files import RawPrompt
from launcher.errors import InputError
from launcher.mesh.shapes import Work
from launcher.tokenizer.input_processor import InputProcessor

_PROMPTS_BETWEEN_REPORTS = 50_000


@dataclass(frozen=True)
class Job:
    """One completion to make."""

    number: int  # of the prompt, from 1
    sample: int
    tokens: list[int]
    extras: dict[str, Any]


class JobList:
    """Checked prompts, kept in a temporary file: any number takes the same memory, and a pipe is read once."""

    def __init__(
        self, prompts: Iterable[RawPrompt], processor: InputProcessor, reserved_keys: Sequence[str] = ()
    ) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 - it lives as long as the list
        self._samples = processor.params.samples
        self._prompts = 0
        longest = 0
        digest = hashlib.sha256()
        for raw in prompts:
            tokens = _checked_tokens(raw, processor, reserved_keys)
            digest.update(str(tokens).encode())
            pickle.dump((tokens, raw.extras), self._file)
            self._prompts += 1
            longest = max(longest, len(tokens))
            if self._prompts % _PROMPTS_BETWEEN_REPORTS == 0:
                log.info("checked %s prompts", f"{self._prompts:,}")
        self.work = Work(len(self), processor.longest(longest), processor.params.logprobs, processor.params.beams)
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return self._prompts * self._samples

    def __iter__(self) -> Iterator[Job]:
        self._file.seek(0)
        for number in range(1, self._prompts + 1):
            tokens, extras = pickle.load(self._file)
            for sample in range(self._samples):
                yield Job(number, sample, tokens, extras)


def _checked_tokens(raw: RawPrompt, processor: InputProcessor, reserved_keys: Sequence[str]) -> list[int]:
    try:
        tokens = processor.encode(raw.prompt)
    except InputError as error:
        raise InputError(f"{raw.origin}: ", *error.parts) from None
    for key in reserved_keys:
        if key in raw.extras:
            raise InputError(f"{raw.origin}: the key {key!r} would clash with the result's own. Rename it.")
    return tokens
