"""No fine-tune runs with wrong numbers."""

import json

import pytest

import launcher
from launcher import InputError
from tests.model_settings import FINE_TUNES, needs_shared


@needs_shared
def test_no_fine_tune_runs_with_wrong_numbers():
    """Each is either right or refused."""
    right = []
    for path in sorted(FINE_TUNES.glob("*/expected.json")):
        expected = json.loads(path.read_text("utf-8"))
        try:
            model = launcher.load(path.parent / expected["config"])
        except InputError:
            continue
        case = expected["cases"][0]
        (scored,) = model.generate([case["prompt_tokens"]], max_new_tokens=0, logprobs=True)
        assert scored.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=expected["tolerance"]), path
        right.append(path)
    assert len(right) >= 4
