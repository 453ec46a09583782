"""Reads the results that an earlier run left, and checks that they are those of these prompts."""

import codecs
import json
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.cli.json_lines import json_line
from launcher.cli.prompt_files import Job
from launcher.cli.results import known_part, result_keys
from launcher.engine.outputs import Completion
from launcher.errors import InputError
from launcher.sampling_params import SamplingParams

_REPLAYED = 5
_LOGPROB_TOLERANCE = 0.01  # other devices round otherwise, by far less


@dataclass(frozen=True)
class Written:
    results: int = 0
    whole_bytes: int = 0  # up to the end of the last whole result
    file_bytes: int = 0
    first: dict[str, Any] | None = None
    last: Sequence[dict[str, Any]] = ()  # a few, in order


def find_written(path: Path, jobs: Iterable[Job], params: SamplingParams) -> Written:
    """An editor may have added a byte-order mark, blank lines or other line ends."""
    count, whole_bytes, expected, has_ended = 0, 0, iter(jobs), False
    first, last = None, deque[dict[str, Any]](maxlen=_REPLAYED)
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            if not (line := raw.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            job = None if has_ended else next(expected, None)
            result = _parsed(line)
            if job is None or not _belongs(line, result, job, params):
                raise InputError(
                    f"cannot resume: line {number - has_ended} of {path} is not the result of these prompts and "
                    "options. Use the same ones as before, or another --output."
                )
            has_ended = result is None or not raw.endswith(b"\n")  # cut off as it was written
            if not has_ended:
                count, whole_bytes, first = count + 1, file.tell(), first or result
                last.append(result)
        return Written(count, whole_bytes, file.tell(), first, last)


def can_replay(params: SamplingParams) -> bool:
    """Whether making a result again shows that the weights and options are the same."""
    return _is_repeatable(params) or params.logprobs


def agree(written: Sequence[dict[str, Any]], replayed: Sequence[Completion], params: SamplingParams) -> bool:
    """Most must, not all: on other devices, a near tie can go the other way."""

    def is_same(result: dict[str, Any], completion: Completion) -> bool:
        if _is_repeatable(params) and result["tokens"] != completion.tokens:
            return False
        scores = result.get("prompt_logprobs") or [], completion.prompt_logprobs or []
        return len(scores[0]) == len(scores[1]) and np.allclose(*scores, rtol=0, atol=_LOGPROB_TOLERANCE)

    return 2 * sum(map(is_same, written, replayed)) > len(written)


def _is_repeatable(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.seed is not None


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _belongs(line: bytes, result: Any, job: Job, params: SamplingParams) -> bool:
    """Whether the line, whole or cut off, is this job's."""
    known = known_part(job, params)
    if result is None:
        # The first form of result files has every number as a float.
        starts = (json_line(known, exact=exact).removesuffix("}\n").encode() for exact in (True, False))
        return any(line.startswith(start) or start.startswith(line) for start in starts)
    if not isinstance(result, dict) or result.keys() != {*job.extras, *result_keys(params)}:
        return False
    return json_line({key: result[key] for key in known}) == json_line(known, exact=False)
