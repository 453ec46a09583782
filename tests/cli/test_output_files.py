"""What --output may replace, and what --resume may go on from."""

import codecs
import json
import shutil
import subprocess

import pytest

from tests.command import LAUNCH, ROOT, environment, launch_here, records, refusal, write_lines
from tests.opening import shard
from tests.originals import save_as_gpt_neo, write_json
from tests.tiny import make_tiny

SEEDED = ("--seed", 3, "--max-new-tokens", 6)
PROMPTS = [{"prompt": f"line {number}", "note": "é"} for number in range(5)]
FIRST_FORM = ROOT / "tests/reference/results_first_form.jsonl"  # of PROMPTS and SEEDED, as d042c39 wrote it


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    prompts = write_lines(folder / "in.jsonl", PROMPTS)
    launch_here("predict", "--config", tiny, "--prompts", prompts, *SEEDED, "--output", folder / "out.jsonl")
    return folder


@pytest.fixture
def resume(tiny, finished, tmp_path):
    """The command that resumes tmp_path/out.jsonl, which has three of the five results."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    output = tmp_path / "out.jsonl"
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]))
    return "predict", "--config", tiny, "--prompts", tmp_path / "in.jsonl", *SEEDED, "--output", output, "--resume"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seed", 4], "seed 3, not 4"),
        (["--temperature", 0.5, "--max-new-tokens", 7], "max_new_tokens 6, not 7; temperature 0.9, not 0.5"),
        (["--precision", "int8"], "precision 'auto', not 'int8'"),
        (["--stop", "x"], "stop [], not ['x']"),
    ],
)
def test_other_options_are_refused(resume, tmp_path, options, words):
    before = (tmp_path / "out.jsonl").read_bytes()
    assert words in refusal(*resume, *options)
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_weights_are_known_by_their_values_and_settings_by_their_effect(resume, finished, tmp_path):
    copy = make_tiny(tmp_path / "copy", "gpt_neo")
    copy.tensors["transformer.h.1.mlp.c_fc.weight"][100, 7] += 0.001
    assert "other weights" in refusal(*resume, "--config", copy.save())
    assert "heads 4, not 2" in refusal(*resume, "--config", make_tiny(copy.folder, "gpt_neo", num_heads=2))
    write_json(make_tiny(copy.folder, "gpt_neo").folder / "generation_config.json", {"top_k": 5})
    assert "top_k 0, not 5" in refusal(*resume, "--config", copy)
    launch_here(*resume, "--config", copy, "--top-k", 0, "--batch", 1, "--no-speculation")
    assert (tmp_path / "out.jsonl").read_bytes() == (finished / "out.jsonl").read_bytes()
    assert "seed 3, not 4" in refusal(*resume, "--seed", 4)  # though nothing is left to do


def test_a_file_with_no_record_is_checked_by_making_its_last_results_again(resume, tmp_path):
    output, whole = tmp_path / "out.jsonl", FIRST_FORM.read_bytes()
    (tmp_path / ".out.jsonl.run").unlink()
    start = b"".join(whole.splitlines(keepends=True)[:3])
    output.write_bytes(start)
    for options in (["--seed", 4], ["--config", make_tiny(tmp_path / "other", "gpt_neo", seed=1)]):
        assert "do not give the last results" in launch_here(*resume, *options, status=2).stderr
    assert output.read_bytes() == start
    output.write_bytes(codecs.BOM_UTF8 + start + b"\n")
    launch_here(*resume)
    assert output.read_bytes() == codecs.BOM_UTF8 + whole
    assert "seed 3, not 4" in refusal(*resume, "--seed", 4)  # now it has a record


def test_an_edited_file_resumes_and_anothers_record_is_not_believed(resume, finished, tmp_path):
    output, whole = tmp_path / "out.jsonl", (finished / "out.jsonl").read_bytes()
    output.write_bytes(whole[: len(output.read_bytes()) + 30].replace(b"\n", b"\r\n") + b"\r\n\r\n")
    launch_here(*resume)
    assert records(output.read_text("utf-8")) == records(whole.decode())
    other = launch_here(*resume[:-3], "--seed", 4).stdout
    output.write_text(other.partition("\n")[0] + "\n", "utf-8")
    assert "do not give the last results" in launch_here(*resume, status=2).stderr


def test_other_keys_come_out_as_they_went_in(tiny, tmp_path):
    extras = (
        '"big": 1e999, "n": [{"id": 0.10000000000000000001}, -1e-999, 1.5], "deep": ' + "[" * 198 + "1e999" + "]" * 198
    )
    (prompts := tmp_path / "in.jsonl").write_text(f'{{{extras}, "prompt": "a"}}\n')
    command = ("predict", "--config", tiny, "--prompts", prompts, "--output", tmp_path / "out.jsonl", "--resume")
    launch_here(*command)
    assert (tmp_path / "out.jsonl").read_text("utf-8").startswith(f'{{{extras}, "prompt_tokens": ')
    assert "1 of the 1" in refusal(*command, status=0)
    for depth in (200, 600, 100_000):
        prompts.write_text('{"prompt": "a", "deep": ' + "[" * depth + "]" * depth + "}")
        assert "line 1 is nested over 200 levels" in refusal(*command)


def test_no_output_replaces_a_file_of_the_model(tmp_path):
    tiny = make_tiny(tmp_path / "ft", "gpt_neo")
    shard(tiny)
    write_json(tiny.folder / "generation_config.json", {})
    (tiny.folder / "pytorch_model.bin").write_bytes(b"PK\x03\x04" + bytes(9))  # which this run does not read
    (tmp_path / "link").symlink_to(tiny.folder / "model-1.safetensors")
    (tmp_path / "twin").hardlink_to(tiny.folder / "model-2.safetensors")
    config = save_as_gpt_neo(tiny, tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for path in before:
        command = ("plan", "--config", config) if path.parent == config.parent else ("predict", "--config", tiny, "a")
        if path.name != "model-0.safetensors":
            assert "one of the model's files" in refusal(*command, "--output", path, "--overwrite")
    message = refusal("predict", "--config", tiny, "a", "--output", tiny.folder / "model-0.safetensors")
    assert "one of the model's files" in message
    assert "--overwrite" not in message
    assert {path: path.read_bytes() for path in before} == before
    (tiny.folder / "notes.txt").write_text("mine to replace")
    launch_here("predict", "--config", tiny, "a", "--output", tiny.folder / "notes.txt", "--overwrite")
    assert "mine to replace" not in (tiny.folder / "notes.txt").read_text("utf-8")


@pytest.mark.parametrize("source", [["--prompts", "-"], []])
def test_prompts_on_standard_input_are_an_input_too(tiny, tmp_path, source):
    prompts = write_lines(tmp_path / "in.jsonl", PROMPTS)
    command = [*LAUNCH, "predict", "--config", tiny, *source, "--output", prompts, "--overwrite"]
    with prompts.open() as file:
        result = subprocess.run(command, stdin=file, env=environment(), capture_output=True, check=False)
    assert result.returncode == 2
    assert b"is also an input" in result.stderr
    assert list(map(json.loads, prompts.read_text().splitlines())) == PROMPTS


def test_plain_text_prompts_resume(tiny, tmp_path):
    prompts = tmp_path / "in.txt"
    output = tmp_path / "out.jsonl"
    prompts.write_text("".join(entry["prompt"] + "\n" for entry in PROMPTS))
    command = ("predict", "--config", tiny, "--prompts", prompts, *SEEDED, "--output", output, "--resume")
    launch_here(*command)
    whole = output.read_bytes()
    assert [{"note": "é", **result} for result in records(whole.decode())] == records(FIRST_FORM.read_text("utf-8"))
    output.write_bytes(whole[: len(whole) // 2])
    assert "has 2 of the 5" in launch_here(*command).stderr
    assert output.read_bytes() == whole
