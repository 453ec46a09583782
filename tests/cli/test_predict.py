"""`launch predict` and `launch bench`, as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.command import LAUNCH, environment, launch, launch_here, records, refusal, write_lines
from tests.tiny import TOKENS, make_tiny, random_prompts

SEEDED = ("--seed", 3, "--max-new-tokens", 12)


def test_text_goes_to_standard_output_and_the_story_to_standard_error(tiny, model):
    result = launch("predict", "--config", tiny, "héllo", *SEEDED, "--temperature", 3)
    text = model.generate("héllo", seed=3, max_new_tokens=12, temperature=3)[0].text
    assert result.stdout == text.replace("\r", "\n") + "\n"
    for stage in ("devices: cpu", "mesh: data:1,model:1", "precision: auto", "loaded in", "generating"):
        assert stage in result.stderr
    assert result.stderr.endswith("tokens/s\n")


def test_json_lines_keep_order_and_other_keys(tiny, model, tmp_path):
    prompts = ["a", [5, 0, 9], "two\nlines\u2028", *random_prompts(0, [60, 2, 30])]
    path = write_lines(tmp_path / "in.jsonl", [{"id": [index], "prompt": each} for index, each in enumerate(prompts)])
    options = ("--samples", 2, "--logprobs", "--top-k", 20, "--top-p", 0.9, "--repetition-penalty", 1.1, "--stop", "e")
    result = launch_here("predict", "--model", tiny, "--prompts", path, *SEEDED, *options, "--batch", 3)
    expected = model.generate(
        prompts,
        seed=3,
        max_new_tokens=12,
        samples=2,
        logprobs=True,
        top_k=20,
        top_p=0.9,
        repetition_penalty=1.1,
        stop="e",
    )
    filled = [{key: value for key, value in vars(each).items() if value is not None} for each in expected]
    assert records(result.stdout) == [
        {"id": [index // 2], "sample": index % 2, **completion} for index, completion in enumerate(filled)
    ]


def test_token_ids_need_no_tokenizer_and_run_on_virtual_devices(tmp_path):
    bare = make_tiny(tmp_path, tokenizer=False)
    arguments = ("predict", "--config", bare, "--prompts", "-", "--temperature", 0, "--max-new-tokens", 1)
    result = launch(*arguments, "--devices", "cpu:4", "--mesh", "model:4", stdin='{"prompt": [1, 2]}')
    best = int(bare.logits([1, 2])[-1].argmax())
    assert records(result.stdout) == [
        {"prompt_tokens": [1, 2], "tokens": [best], "text": None, "finish_reason": "length"}
    ]
    assert "mesh: data:1,model:4" in result.stderr
    assert "--tokenizer" in refusal("predict", "--config", bare, "text")


def test_a_prompt_file_loses_only_its_mark_and_its_last_newline(tiny, model, tmp_path):
    (tmp_path / "a b.txt").write_bytes("\ufeffone\r\ntwo \r\n\r\n".encode())
    arguments = ("predict", "--config", tiny, "--prompt", "~/a b.txt", "--format", "jsonl", "--max-new-tokens", 0)
    result = launch(*arguments, HOME=tmp_path)
    (record,) = records(result.stdout)
    assert model.vocabulary.tokenizer.decode(record["prompt_tokens"]) == "one\ntwo \n"
    assert "b.txt has blank lines or spaces at its end. The model" in result.stderr


def test_piped_text_is_the_prompt_only_where_no_other_is_given(tiny, model):
    arguments = ("predict", "--config", tiny, "--format", "jsonl", "--max-new-tokens", 0)
    (record,) = records(launch(*arguments, stdin="one\ntwo\n").stdout)
    assert model.vocabulary.tokenizer.decode(record["prompt_tokens"]) == "one\ntwo"
    assert "prompt 1: " in refusal(*arguments, "x" * 200, stdin="\0")
    assert "`--prompts -`" in refusal(*arguments, stdin='{"prompt": "a"}\n')
    in_a_job = {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0}
    assert "each process of the run needs it" in refusal(*arguments, stdin="only process 0 has this", **in_a_job)


@pytest.mark.parametrize("redirection", ["</dev/null", "<&-"])
def test_no_standard_input_is_no_prompt(tiny, redirection):
    start = ["sh", "-c", f'"$@" {redirection}', "sh", *LAUNCH]
    assert "there is no prompt" in launch("predict", "--config", tiny, start=start, status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "absent.txt"], "cannot read --prompt 'absent.txt'"),
        (["--prompt", "-"], "is empty"),
        (["--checkpoint", "./absent", "a"], "does not exist"),
        (["--config", "gpt-neo-125", "a"], "Did you mean 'gpt-neo-125m'"),
        (["--config", "absent/config.json", "a"], "does not exist"),
        (["--temprature", "1", "a"], "No such option"),
        (["--temperature", "-1", "a"], "--temperature is -1.0"),
        (["x" * 97], "prompt 1: the prompt has 97 tokens"),
        (["x" * 20, "--context", "10"], "context of 10"),
        (["a", "--context", "97"], "Use 96 or less"),
        (["a", "--precision", "int3"], "Use one of: auto"),
        (["a", "--processes", "2"], "Give all three"),
        (["a", "--devices", "cpu:0"], "names no devices"),
        (["a", "--mesh", "x:2"], "not a mesh"),
        (["a", "--resume"], "Name it with --output"),
        (["a", "--output", "absent/out.txt"], "cannot write"),
        (["a", "--logprobs", "--format", "text"], "need --format jsonl"),
        ([], "no prompt"),
    ],
)
def test_bad_options_exit_2_before_jax_starts(tiny, arguments, message):
    assert message in refusal("predict", "--config", tiny, *arguments)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": [%d]}' % TOKENS, f"line 3: the token id {TOKENS} is outside"),
        (b'{"prompt": "a",}', "line 3 is not JSON"),
        (b'{"input": "a"}', "line 3 has no key 'prompt'"),
        (b'{"prompt": "a", "text": "b"}', "line 3: the key 'text' would clash"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_last_line_exits_2_before_jax_starts(tiny, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_bytes(b'{"prompt": "fine"}\n\n' + line)
    assert message in refusal("predict", "--config", tiny, "--prompts", tmp_path / "in.jsonl")


def test_a_mesh_or_model_too_large_exits_3(tiny, tmp_path):
    assert "needs 2 devices" in refusal("predict", "--config", tiny, "a", "--mesh", "model:2", status=3)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemTotal: 1000 kB\nMemAvailable: 500 kB\n")
    assert "to spare" in refusal("predict", "--config", tiny, "a", status=3, LAUNCH_SYSROOT=tmp_path)


def test_non_finite_logits_exit_1_with_a_traceback_only_on_request(tmp_path):
    broken = make_tiny(tmp_path)
    broken.tensors["transformer.ln_f.bias"][0] = float("nan")
    result = launch_here("predict", "--config", broken.save(), "a", status=1)
    assert (result.stdout, "not finite" in result.stderr) == ("", True)
    assert "Traceback" in launch_here("predict", "--config", broken, "a", "--verbose", status=1).stderr


def test_a_file_is_never_overwritten_unasked(tiny, tmp_path):
    prompts, output = write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}]), tmp_path / "notes.txt"
    output.write_text("my notes")
    start = ("predict", "--config", tiny, "--prompts", prompts)
    assert "exists. Add --resume to go on from it, or --overwrite" in refusal(*start, "--output", output)
    assert "cannot resume" in refusal(*start, "--output", output, "--resume")
    assert "also an input" in refusal(*start, "--output", prompts, "--overwrite")
    assert "--truncate" in refusal(*start, "x" * 200, "--output", output, "--overwrite")
    assert output.read_text() == "my notes"
    launch_here(*start, "--output", output, "--overwrite")
    assert len(records(output.read_text("utf-8"))) == 1


def start(*arguments, **options):
    return subprocess.Popen([*LAUNCH, *map(str, arguments)], env=environment(), **options)


def test_results_survive_ctrl_c_and_resume_goes_on_from_them(tiny, tmp_path):
    prompts = write_lines(tmp_path / "in.jsonl", [{"prompt": f"line {number}"} for number in range(300)])
    command, output = (
        ("predict", "--config", tiny.folder, "--prompts", prompts, *SEEDED, "--samples", 2),
        tmp_path / "out",
    )
    with start(*command, "--output", output, stderr=subprocess.PIPE) as run:
        while run.poll() is None and not (output.exists() and output.stat().st_size > 1000):
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        assert b"--resume" in run.communicate()[1]
    assert run.returncode == 130
    whole, kept = launch_here(*command).stdout.encode(), output.read_bytes()
    assert whole.startswith(kept) and kept.endswith(b"\n") and len(kept) < len(whole)
    output.write_bytes(kept[:-9])  # as a power cut leaves it
    launch_here(*command, "--output", output, "--resume")
    assert output.read_bytes() == whole
    assert "600 of the 600" in refusal(*command, "--output", output, "--resume", status=0)
    assert "cannot resume: line 1" in refusal(*command, "--output", output, "--resume", "--logprobs")


def test_memory_does_not_grow_with_the_prompt_file(tiny, tmp_path):
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)\n"
    script += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"

    def peak(count):
        lines = ({"prompt": "a" * 9, "note": f"{number:5000}"} for number in range(count))
        arguments = (
            "--prompts",
            write_lines(tmp_path / "in.jsonl", lines),
            "--output",
            os.devnull,
            "--max-new-tokens",
            1,
        )
        return int(
            launch("predict", "--config", tiny, *arguments, start=[sys.executable, "-c", script, *LAUNCH]).stdout
        )

    peak(20)  # compiles
    assert peak(8000) < 1.05 * peak(800)  # keeping the lines would add a fifth


def test_a_closed_pipe_ends_quietly(tiny):
    with start("predict", "--config", tiny.folder, "a", "--samples", 9999, stdout=-1, stderr=-1) as run:
        run.stdout.readline()
        run.stdout.close()
        assert run.stderr.read().decode().splitlines()[-1].startswith("generating")


def test_bench_fits_its_work_to_the_model(tiny):
    rows = records(launch_here("bench", "--config", tiny, "--json", "--batch", 3).stdout)
    assert [(row["name"], row["prompts"]) for row in rows] == [("decode", 1), ("batch", 3), ("prefill", 1)]
    assert all(row["prompt_tokens"] + row["new_tokens"] <= 96 and row["tokens_per_second"] > 0 for row in rows)


def test_caches_are_used_and_survive_damage(tiny, model, tmp_path):
    model.generate("a b", seed=3, max_new_tokens=12)
    # Compiling two kernels shows as much as compiling them all.
    compiled = Path(os.environ["LAUNCH_CACHE_DIR"], "kernels")
    shutil.copytree(compiled, tmp_path / "kernels", ignore=shutil.ignore_patterns("dispatch*", "pack*", "tmp*"))

    def predict():
        return launch("predict", "--config", tiny, "a b", *SEEDED, "--format", "jsonl", LAUNCH_CACHE_DIR=tmp_path)

    def entries():
        return {path: path.stat().st_ino for path in tmp_path.glob("*/*")}

    cold, written = predict(), entries()
    assert "compiling the" in cold.stderr
    assert {path.parent.name for path in written} == {"kernels", "programs"}
    assert all(path.parent.stat().st_mode & 0o077 == 0 for path in written)
    assert (json.loads(predict().stdout), entries()) == (json.loads(cold.stdout), written)
    for path in [*tmp_path.glob("programs/*"), *tmp_path.glob("kernels/pack*")]:
        os.truncate(path, path.stat().st_size // 2)
    assert predict().stdout == cold.stdout
    assert "compiling the" not in predict().stderr
