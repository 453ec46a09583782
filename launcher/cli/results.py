"""Prints completions as text or as JSON lines."""

import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any, Protocol, TextIO

from launcher.cli.console import is_quiet, mark_text, printable
from launcher.cli.jobs import Job
from launcher.cli.json_lines import json_line
from launcher.engine.outputs import Completion
from launcher.engine.sequence import Sequence
from launcher.sampling_params import SamplingParams
from launcher.tokenizer.input_processor import InputProcessor

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Printer(Protocol):
    """Writes a run's results to a file, in one format."""

    on_terminal: bool

    def show(self, job: Job, sequence: Sequence) -> None:
        """Prints what is new. It is called after each step for the oldest sequence, until that is finished."""


def result_keys(params: SamplingParams) -> list[str]:
    """The keys that a JSON result has, beside those copied from its prompt's line."""
    keys = [field.name for field in fields(Completion)]
    if not params.logprobs:
        keys = [key for key in keys if not key.endswith("logprobs")]
    if not params.top_logprobs:
        keys = [key for key in keys if not key.endswith("top_logprobs")]
    if params.samples > 1:
        keys.insert(0, "sample")
    return keys


def known_part(job: Job, params: SamplingParams) -> dict[str, Any]:
    """The start of a result, which the job alone decides."""
    known = dict(job.extras)
    if params.samples > 1:
        known["sample"] = job.sample
    known["prompt_tokens"] = job.tokens
    return known


class JsonPrinter:
    """Prints a line for each finished completion. `on_first` gets the first line before it is written."""

    def __init__(self, file: TextIO, params: SamplingParams, on_first: Callable[[str], None] | None = None) -> None:
        self.on_terminal = file.isatty()
        self._file = file
        self._params = params
        self._keys = result_keys(params)
        self._on_first = on_first

    def show(self, job: Job, sequence: Sequence) -> None:
        if not sequence.finish_reason:
            return
        generated = {key: value for key, value in vars(sequence.completion()).items() if key in self._keys}
        line = json_line(known_part(job, self._params) | generated)
        if self._on_first:
            self._on_first(line)
            self._on_first = None
        self._file.write(line)
        self._file.flush()


class TextPrinter:
    """Streams each continuation. Without a tokenizer it prints token ids."""

    def __init__(self, file: TextIO, processor: InputProcessor, *, headed: bool) -> None:
        self.on_terminal = file.isatty()
        self._file = file
        self._tokenizer = processor.vocabulary.tokenizer
        self._samples = processor.params.samples
        self._headed = headed
        self._echo = self.on_terminal and sys.stderr.isatty() and not is_quiet()
        self._current: Job | None = None

    def show(self, job: Job, sequence: Sequence) -> None:
        if job is not self._current:
            self._current = job
            self._begin(job)
        text = sequence.release_text()
        if sequence.finish_reason:
            if self._tokenizer is None:
                text += " ".join(str(token) for token in sequence.completion().tokens)
            text += "\n"
        self._file.write(printable(text) if self.on_terminal else text)
        self._file.flush()
        mark_text(is_finished=bool(sequence.finish_reason))

    def _begin(self, job: Job) -> None:
        if self._headed:
            sample = f", sample {job.sample}" if self._samples > 1 else ""
            print(f"--- prompt {job.number}{sample} ---", file=self._file, flush=True)
        if self._echo and self._tokenizer:  # on standard error, since the prompt is not a result
            prompt = printable(self._tokenizer.decode(job.tokens, skip_special_tokens=False))
            print(_DIM + prompt + _PLAIN, end="", file=sys.stderr, flush=True)
