"""Prints completions as text or as JSON lines."""

import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Protocol, TextIO

from launcher.cli.console import printable
from launcher.cli.json_lines import json_line
from launcher.cli.prompt_files import Job
from launcher.engine.outputs import Completion
from launcher.engine.sequence import Sequence
from launcher.sampling_params import SamplingParams
from launcher.tokenizer.input_processor import InputProcessor

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Printer(Protocol):
    def show(self, job: Job, sequence: Sequence) -> None:
        """Called after each step for the oldest draft, until it is finished."""


def result_keys(params: SamplingParams) -> list[str]:
    keys = [field.name for field in fields(Completion) if params.logprobs or not field.name.endswith("logprobs")]
    return ["sample", *keys] if params.samples > 1 else keys


def known_part(job: Job, params: SamplingParams) -> dict[str, Any]:
    """The start of a result, which the job alone decides."""
    return {**job.extras, **({"sample": job.sample} if params.samples > 1 else {}), "prompt_tokens": job.tokens}


class JsonPrinter:
    def __init__(self, file: TextIO, params: SamplingParams, on_first: Callable[[str], None] | None = None) -> None:
        self._file, self._params, self._keys = file, params, result_keys(params)
        self._on_first = on_first

    def show(self, job: Job, sequence: Sequence) -> None:
        if sequence.finish_reason:
            made = {key: value for key, value in vars(sequence.completion()).items() if key in self._keys}
            line = json_line(known_part(job, self._params) | made)
            if self._on_first:
                self._on_first(line)
                self._on_first = None
            self._file.write(line)
            self._file.flush()


class TextPrinter:
    """Streams each continuation. Without a tokenizer it prints token ids."""

    def __init__(self, file: TextIO, processor: InputProcessor, *, headed: bool) -> None:
        self._file, self._tokenizer, self._samples = file, processor.vocabulary.tokenizer, processor.params.samples
        self._headed, self._on_terminal = headed, file.isatty()
        self._echo = self._on_terminal and sys.stderr.isatty()
        self._current: Job | None = None

    def show(self, job: Job, sequence: Sequence) -> None:
        if job is not self._current:
            self._current = job
            self._begin(job)
        text = sequence.release_text()
        if sequence.finish_reason:
            text += "\n" if self._tokenizer else " ".join(map(str, sequence.completion().tokens)) + "\n"
        self._file.write(printable(text) if self._on_terminal else text)
        self._file.flush()

    def _begin(self, job: Job) -> None:
        if self._headed:
            sample = f", sample {job.sample}" if self._samples > 1 else ""
            print(f"--- prompt {job.number}{sample} ---", file=self._file, flush=True)
        if self._echo and self._tokenizer:  # on standard error, since the prompt is not a result
            prompt = printable(self._tokenizer.decode(job.tokens, skip_special_tokens=False))
            print(_DIM + prompt + _PLAIN, end="", file=sys.stderr, flush=True)
