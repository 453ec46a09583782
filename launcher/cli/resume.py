"""Reads the results that an earlier run left, and checks that they are those of these prompts."""

import codecs
import json
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from launcher.cli.jobs import Job
from launcher.cli.json_lines import json_line
from launcher.cli.results import known_part, result_keys
from launcher.engine.outputs import Completion
from launcher.errors import InputError
from launcher.sampling_params import SamplingParams

_REPLAYED = 5
_LOGPROB_TOLERANCE = 0.01  # other devices round otherwise, by far less


@dataclass(frozen=True)
class Written:
    """The results that an output file already holds."""

    results: int = 0
    whole_bytes: int = 0  # up to the end of the last whole result
    file_bytes: int = 0
    first: dict[str, Any] | None = None
    last: Sequence[dict[str, Any]] = ()  # a few, in order


def find_written(path: Path, jobs: Iterable[Job], params: SamplingParams) -> Written:
    """The results in a file, each checked against its job.

    An editor may have added a byte-order mark, blank lines or other line ends.
    """
    expected = iter(jobs)
    count = 0
    whole_bytes = 0
    is_cut_off = False  # whether a line was cut as it was written, which only the last may be
    first = None
    last: deque[dict[str, Any]] = deque(maxlen=_REPLAYED)
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            line = raw.removeprefix(codecs.BOM_UTF8).strip()
            if not line:
                continue
            job = None if is_cut_off else next(expected, None)
            result = _parsed(line)
            if job is None or not _belongs(line, result, job, params):
                at_fault = number - 1 if is_cut_off else number
                raise InputError(
                    f"cannot resume: line {at_fault} of {path} is not the result of these prompts and "
                    "options. Use the same ones as before, or another --output."
                )
            is_cut_off = result is None or not raw.endswith(b"\n")
            if not is_cut_off:
                count += 1
                whole_bytes = file.tell()
                first = first or result
                last.append(result)
        return Written(count, whole_bytes, file.tell(), first, last)


def can_replay(params: SamplingParams) -> bool:
    """Whether making a result again shows that the weights and options are the same."""
    return _is_repeatable(params) or params.logprobs


def agree(written: Sequence[dict[str, Any]], replayed: Sequence[Completion], params: SamplingParams) -> bool:
    """Whether most results came out the same again. Not all must: on other devices, a near tie can go the other way."""
    pairs = zip(written, replayed, strict=False)
    same = sum(_is_same(result, completion, params) for result, completion in pairs)
    return 2 * same > len(written)


def _is_same(result: dict[str, Any], completion: Completion, params: SamplingParams) -> bool:
    if _is_repeatable(params) and result["tokens"] != completion.tokens:
        return False
    before = result.get("prompt_logprobs") or []
    now = completion.prompt_logprobs or []
    return len(before) == len(now) and np.allclose(before, now, rtol=0, atol=_LOGPROB_TOLERANCE)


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
