"""`launch predict`: the stages of one run, from its checks to its last result."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from launcher.cli.console import clear_of, log, progress, report_error, reserve_standard_output
from launcher.cli.generation import generate
from launcher.cli.history import History
from launcher.cli.jobs import Job, JobList
from launcher.cli.output import Output
from launcher.cli.prompt_files import NO_PROMPT, STANDARD_INPUT, RawPrompt, read_piped_prompt, read_prompts
from launcher.cli.results import JsonPrinter, Printer, TextPrinter, result_keys
from launcher.cli.resume import Written, agree, can_replay
from launcher.cli.run_record import RunRecord
from launcher.cli.terminal import typed_prompts
from launcher.engine.startup import start_model
from launcher.errors import InputError, as_flag
from launcher.mesh.shapes import Work
from launcher.preflight.admission import check_devices
from launcher.preflight.stages import Preflight
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingParams

if TYPE_CHECKING:
    from launcher.engine.model import Model


_NOWHERE = Output(Path(os.devnull))  # only the first process of a run prints


@dataclass(frozen=True)
class Prediction:
    """One run of `launch predict`."""

    preflight: Preflight
    options: Mapping[str, Any]  # for generating; None where the user left one out
    output: Output
    as_json: bool

    @cached_property
    def _group(self) -> ProcessGroup:
        return ProcessGroup.of(self.preflight.run)

    @cached_property
    def params(self) -> SamplingParams:
        return self.preflight.sampling_defaults.resolve(self.options)

    def run(self, texts: list[str], text_file: Path | None, lines_file: Path | None) -> None:
        if not self.as_json and (self.options["logprobs"] or self.output.resume):
            raise InputError("--logprobs and --resume need --format jsonl. Leave --format text out.")
        group = self._group
        if not group.is_first and self.output != _NOWHERE:
            replace(self, output=_NOWHERE).run(texts, text_file, lines_file)
            return
        if group.cluster:
            reserve_standard_output()
        inputs = [path.expanduser() for path in (text_file, lines_file) if path]
        is_given = bool(texts or inputs)
        is_piped = not is_given and sys.stdin is not None and not sys.stdin.isatty()
        if is_piped:
            inputs.append(STANDARD_INPUT)
        self.output.check([*inputs, Path(self.preflight.model.config)], self.preflight)
        check_devices(self.preflight)
        if is_given:
            self._run_given(read_prompts(texts, text_file, lines_file))
        elif group.cluster:  # mpirun gives standard input only to process 0
            raise InputError(
                "there is no prompt, and each process of the run needs it. Give text, --prompts FILE or --prompt FILE."
            )
        elif is_piped:
            self._run_given(read_piped_prompt())
        elif sys.stdin and not self.output.resume:
            self._run_typed()
        else:
            raise InputError(NO_PROMPT)

    def _run_given(self, prompts: Iterable[RawPrompt]) -> None:
        processor = self.preflight.input_processor(self.params)
        reserved_keys = result_keys(self.params) if self.as_json else []
        jobs = JobList(prompts, processor, reserved_keys)
        written = self.output.find_written(jobs, self.params)
        record = None
        if self.as_json and self.output.path and self.output.can_be_resumed:
            record = RunRecord(self.output.path, self.preflight, processor)
        to_replay = 0
        if written.results:
            if record is None or not record.vouches_for(written.first):
                to_replay = len(written.last)
            log.info("resuming: %s has %d of the %d results", self.output.path, written.results, len(jobs))
        if written.results == len(jobs) and not self._group.cluster:
            return
        if record and not self._group.cluster:  # whose other processes would wait to join
            record.weights()  # read now, while the model takes no memory
        model = start_model(self.preflight, jobs.work, (jobs.digest, self.params), progress, self.options)
        weights = record.weights() if record else {}
        skipped, replayed = model.group.broadcast([written.results, to_replay])  # process 0 has the file
        if replayed:
            last_jobs = list(islice(jobs, skipped - replayed, skipped))
            self._check_by_replaying(model, last_jobs, jobs.work, written)

        def write_record(line: str) -> None:
            if record:
                record.write(weights, written.first or json.loads(line))

        try:
            with self.output.opened(written) as file, clear_of(file):
                generate(model, self.params, jobs, self._printer(file, jobs, write_record), skipped)
        except KeyboardInterrupt:
            if record:
                log.warning("interrupted. Run again with --resume to go on")
            else:
                log.info("interrupted")
            raise

    def _check_by_replaying(self, model: "Model", jobs: list[Job], work: Work, written: Written) -> None:
        """Makes the last results again, for a file that has no record of its run, such as a copy."""
        if not can_replay(self.params):
            log.warning("%s has no record of its run, so its weights and options are not checked", self.output.path)
            return
        processor = model.input_processor(self.params)
        sequences = (model.new_sequence(job.tokens, job.sample, processor) for job in jobs)
        completions = [sequence.completion() for sequence in model.run(sequences, work) if sequence.finish_reason]
        if not model.group.broadcast(agree(written.last, completions, self.params)):
            raise InputError(
                f"cannot resume: these weights and options do not give the last results in {self.output.path}. Use "
                "the same as before, or another --output."
            )

    def _run_typed(self) -> None:
        processor = self.preflight.input_processor(self.params)
        processor.vocabulary.require_tokenizer("typing prompts")
        history = History()
        model = start_model(self.preflight, progress=progress, options=self.options)
        with self.output.opened(Written()) as file:
            for text in typed_prompts(history):
                try:
                    jobs = JobList([RawPrompt("prompt", text, {})], processor)
                    with clear_of(file):
                        generate(model, self.params, jobs, self._printer(file, jobs))
                except InputError as error:
                    report_error(error.message(as_flag))
                except KeyboardInterrupt:
                    log.info("interrupted")

    def _printer(self, file: TextIO, jobs: JobList, on_first: Callable[[str], None] | None = None) -> Printer:
        if self.as_json:
            return JsonPrinter(file, self.params, on_first)
        processor = self.preflight.input_processor(self.params)
        return TextPrinter(file, processor, headed=len(jobs) > 1)
