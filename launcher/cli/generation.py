"""Runs jobs through the model and prints their completions, with progress and closing figures."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from launcher.cli.console import log, progress
from launcher.cli.jobs import Job, JobList
from launcher.cli.results import Printer, TextPrinter
from launcher.engine.sequence import Sequence
from launcher.sampling_params import SamplingParams

if TYPE_CHECKING:
    from launcher.engine.model import Model


def generate(model: "Model", params: SamplingParams, jobs: JobList, printer: Printer, skipped: int = 0) -> None:
    """Prints a completion for each job after the first `skipped`, in order."""
    processor = model.input_processor(params)
    count = len(jobs) - skipped
    started_jobs: deque[Job] = deque()

    def sequences() -> Iterator[Sequence]:
        for job in islice(jobs, skipped, None):
            started_jobs.append(job)
            yield model.new_sequence(job.tokens, job.sample, processor)

    log.info("generating: %s", _counted(count, "completion"))
    finished = 0
    prompt_tokens = 0
    new_tokens = 0
    started_at = model.executor.programs.clock()
    compiled_before = model.executor.programs.compile_seconds
    with _progress_beside(printer) as report:
        for sequence in model.run(sequences(), replace(jobs.work, sequences=count)):
            printer.show(started_jobs[0], sequence)
            if sequence.finish_reason:
                started_jobs.popleft()
                finished += 1
                prompt_tokens += len(sequence.prompt)
                new_tokens += sequence.new_tokens
                report(finished / count)
            else:
                report((finished + sequence.num_computed / sequence.longest) / count)
    seconds = max(model.executor.programs.clock() - started_at, 1e-6)
    _log_figures(prompt_tokens, new_tokens, seconds, model.executor.programs.compile_seconds - compiled_before)


def _progress_beside(printer: Printer) -> AbstractContextManager[Callable[[float], None]]:
    """The display of progress. A bar would overwrite results on a terminal, and text there is its own progress."""
    if printer.on_terminal and isinstance(printer, TextPrinter):
        return contextlib.nullcontext(lambda _done: None)
    return progress("generating", bar=not printer.on_terminal)


def _log_figures(prompt_tokens: int, new_tokens: int, seconds: float, compile_seconds: float) -> None:
    counts = f"{_counted(prompt_tokens, 'prompt token')} and {_counted(new_tokens, 'new token')}"
    duration = f"{seconds:.1f} s"
    if compile_seconds >= 0.05:
        duration += f" (and {compile_seconds:.1f} s compiling)"
    rate = f"{new_tokens / seconds:.1f} tokens/s" if new_tokens else f"{prompt_tokens / seconds:.1f} prompt tokens/s"
    log.info("done: %s in %s, %s", counts, duration, rate)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
