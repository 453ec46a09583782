"""The file that --output names: never overwritten unasked, and resumed only from its own results."""

import contextlib
import fcntl
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from launcher.cli.prompt_files import Job
from launcher.cli.results import json_line, known_part, result_keys
from launcher.errors import InputError
from launcher.options import Generation


@dataclass(frozen=True)
class Written:
    """What an earlier run left."""

    results: int = 0
    whole_bytes: int = 0  # up to the end of the last whole line
    file_bytes: int = 0


@dataclass(frozen=True)
class Output:
    path: Path | None  # None is standard output
    overwrite: bool = False
    resume: bool = False

    def check(self, inputs: Iterable[Path | None]) -> None:
        if self.overwrite and self.resume:
            raise InputError("--overwrite and --resume contradict each other. Give one.")
        if self.path is None:
            if self.overwrite or self.resume:
                raise InputError("--overwrite and --resume are about a file. Name it with --output.")
            return
        if self.path.is_dir() or not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
            raise InputError(f"cannot write --output {self.path}. Name a file in a folder that exists and is yours.")
        if self.path.is_file():
            if any(path and os.path.isfile(path) and self.path.samefile(path) for path in inputs):
                raise InputError(f"--output {self.path} is also an input. Name another file.")
            if not (self.overwrite or self.resume):
                raise InputError(f"{self.path} exists. Add --resume to go on from it, or --overwrite to replace it.")

    def find_written(self, jobs: Iterable[Job], generation: Generation) -> Written:
        if not (self.resume and self.path and self.path.is_file()):
            return Written()
        results, whole_bytes, expected = 0, 0, iter(jobs)
        with self.path.open("rb") as file:
            for line in file:
                job = next(expected, None)
                if job is None or not _is_result(line, job, generation):
                    raise InputError(
                        f"cannot resume: line {results + 1} of {self.path} is not the result of these prompts and "
                        "options. Use the same ones as before, or another --output."
                    )
                if line.endswith(b"\n"):
                    results, whole_bytes = results + 1, whole_bytes + len(line)
            return Written(results, whole_bytes, file.tell())

    @contextlib.contextmanager
    def opened(self, written: Written) -> Iterator[TextIO]:
        if self.path is None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")
            yield sys.stdout
            return
        with self.path.open("a", encoding="utf-8", newline="") as file:
            if self.path.is_file():
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    in_use = not self.overwrite and os.fstat(file.fileno()).st_size != written.file_bytes
                except OSError as error:  # some network file systems have no locks
                    in_use = isinstance(error, BlockingIOError)
                if in_use:
                    raise InputError(f"another process is writing {self.path}. Let it end, or name another file.")
                file.truncate(written.whole_bytes)
            yield file


def _is_result(line: bytes, job: Job, generation: Generation) -> bool:
    start = json_line(known_part(job, generation)).removesuffix("}\n").encode()
    if not line.endswith(b"\n"):  # cut off as it was written
        return line.startswith(start) or start.startswith(line)
    try:
        return line.startswith(start) and json.loads(line).keys() == {*job.extras, *result_keys(generation)}
    except ValueError:
        return False
