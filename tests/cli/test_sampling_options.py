"""The flags of the sampling controls, and what a run's record keeps of them."""

import json
from dataclasses import asdict

import pytest

from tests.command import launch_here, records

SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 9}
# For each set of flags, the same in Python.
CASES = {
    "--seed 1 --min-p 0.05 --typical-p 0.8 --presence-penalty 0.5 --frequency-penalty 0.2 --no-repeat-ngram 2 "
    "--min-new-tokens 2 --ban a --ban in --logit-bias 5=3 --logit-bias 6=-inf --stop-token 5 --top-logprobs 2": {
        "seed": 1,
        "min_p": 0.05,
        "typical_p": 0.8,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "no_repeat_ngram": 2,
        "min_new_tokens": 2,
        "ban": ["a", "in"],
        "logit_bias": {5: 3, 6: float("-inf")},
        "stop_token": [5],
        "top_logprobs": 2,
    },
    "--seed 1 --json-schema schema.json": {"seed": 1, "json_schema": SCHEMA},
    "--beams 2 --length-penalty 0 --early-stopping --regex [a-f]+": {
        "beams": 2,
        "length_penalty": 0,
        "early_stopping": True,
        "regex": "[a-f]+",
    },
}


@pytest.fixture
def predict(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))

    def run(flags, status=0):
        words = "--config", tiny, "the", "in", "--max-new-tokens", 4, "--output", "out.jsonl", *flags.split()
        return launch_here("predict", *words, status=status)

    return run


@pytest.mark.parametrize("flags", CASES)
def test_flags_give_what_python_does_and_the_file_resumes(predict, model, tmp_path, flags):
    predict(flags)
    output = tmp_path / "out.jsonl"
    whole = output.read_text()
    made = map(asdict, model.generate(["the", "in"], max_new_tokens=4, **CASES[flags]))
    expected = [{key: value for key, value in each.items() if value is not None} for each in made]
    assert records(whole) == json.loads(json.dumps(expected))
    output.write_text(whole[:-9])
    predict(flags + " --resume")
    assert output.read_text() == whole


def test_a_record_from_before_an_option_is_of_a_run_without_it(predict, tmp_path):
    predict("--seed 1")
    path = tmp_path / ".out.jsonl.run"
    record = json.loads(path.read_text())
    names = list(record["settings"])
    for name in names[names.index("min_p") : names.index("regex") + 1]:
        del record["settings"][name]
    path.write_text(json.dumps(record))
    assert "has 2 of the 2 results" in predict("--seed 1 --resume").stderr
    assert "min_p 0, not 0.1" in predict("--seed 1 --resume --min-p 0.1", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--logit-bias 5", "--logit-bias is '5', but it must be a token id and a number"),
        ("--json-schema absent.json", "--json-schema: cannot read absent.json"),
        ("--beams 4 --temperature 1", "--temperature is 1.0, but a search with --beams 4"),
        ("--stop-token 9999", "--stop-token has the token id 9999"),
        ("--top-logprobs 2 --format text", "--format jsonl"),
    ],
)
def test_a_bad_flag_is_named(predict, flags, message):
    assert message in predict(flags, status=2).stderr
