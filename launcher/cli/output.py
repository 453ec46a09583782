"""The file that --output names: never overwritten unasked, and resumed only from its own results."""

import contextlib
import fcntl
import io
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from launcher.cli.jobs import Job
from launcher.cli.prompt_files import STANDARD_INPUT
from launcher.cli.resume import Written, find_written
from launcher.errors import InputError
from launcher.preflight.model_files import refuse_model_file
from launcher.preflight.stages import Preflight
from launcher.sampling_params import SamplingParams


@dataclass(frozen=True)
class Output:
    """Where results go, and what may be done to a file that is there."""

    path: Path | None  # None is standard output
    overwrite: bool = False
    resume: bool = False

    def check(self, inputs: Iterable[Path], preflight: Preflight) -> None:
        if self.overwrite and self.resume:
            raise InputError("--overwrite and --resume contradict each other. Give one.")
        if self.path is None:
            if self.overwrite or self.resume:
                raise InputError("--overwrite and --resume are about a file. Name it with --output.")
            return
        changed = self.path if self.path.exists() else self.path.parent
        if self.path.is_dir() or not os.access(changed, os.W_OK):
            raise InputError(f"cannot write --output {self.path}. Name a file in a folder that exists and is yours.")
        if self.path.is_file():
            files = ("/dev/stdin" if path == STANDARD_INPUT else path for path in inputs)
            if any(os.path.isfile(path) and self.path.samefile(path) for path in files):
                raise InputError(f"--output {self.path} is also an input. Name another file.")
            refuse_model_file(self.path, preflight)
            if not (self.overwrite or self.resume):
                raise InputError(f"{self.path} exists. Add --resume to go on from it, or --overwrite to replace it.")

    @property
    def can_be_resumed(self) -> bool:
        """Whether the output is a regular file, and not a pipe or a device."""
        return self.path is not None and (self.path.is_file() or not self.path.exists())

    def find_written(self, jobs: Iterable[Job], params: SamplingParams) -> Written:
        if not (self.resume and self.path and self.path.is_file()):
            return Written()
        return find_written(self.path, jobs, params)

    @contextlib.contextmanager
    def opened(self, written: Written) -> Iterator[TextIO]:
        """The output, open for appending after the whole results that it holds."""
        if self.path is None:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8")
            yield sys.stdout
            return
        with self.path.open("a", encoding="utf-8", newline="") as file:
            if self.path.is_file():
                if not self._claim(file, written):
                    raise InputError(f"another process is writing {self.path}. Let it end, or name another file.")
                file.truncate(written.whole_bytes)
            yield file

    def _claim(self, file: TextIO, written: Written) -> bool:
        """Locks the file. Returns False if another process holds it, or has written to it since we read it."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems have no locks
            return True
        return self.overwrite or os.fstat(file.fileno()).st_size == written.file_bytes
