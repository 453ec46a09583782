"""Runs the manual: each recipe in a shell on the original tools' files, and the other examples on tiny models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import typer
from typer.testing import CliRunner

from launcher.cli.app import app
from tests.adapters import random_lora, save_adapter
from tests.command import ROOT, SHARED, environment, launch, records, refusal, write_lines
from tests.hosts import holding
from tests.originals import NEO_2_7B, save_as_gpt_neo, write_json
from tests.tiny import make_tiny

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not here")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/recipes.md"})]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def follow(recipe, folder):
    python = shlex.quote(sys.executable)
    script = blocks(ROOT / "docs/recipes.md", "sh")[recipe]
    script = re.sub(r"^launch ", f"{python} -m launcher ", script, flags=re.MULTILINE)
    script = script.replace("scripts/gpt-neo-main", f"{python} -m launcher.cli.gpt_neo_main")
    result = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=environment(),
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


def original(name, place, key="prompt_tokens"):
    """Puts a checkpoint and its prompts where a recipe expects them, and gives the original tool's cases."""
    place.symlink_to(SHARED / "checkpoints" / name)
    cases = json.loads((place / "expected.json").read_text("utf-8"))["cases"]
    cases = [case for case in cases if key in case]
    write_lines(place.with_name("in.jsonl"), [{"prompt": case[key]} for case in cases])
    return cases


def check_tokens(output, cases):
    results = records("".join(line for line in output.splitlines(keepends=True) if line.startswith("{")))
    assert [result["tokens"] for result in results] == [case["tokens"] for case in cases] != []


@needs_shared
@pytest.mark.skipif(sys.platform != "linux", reason="TPUs come only with Linux")
def test_a_held_tpu_and_eight_shards(host, tmp_path):
    host.add_tpus()
    cases = original("gptj-mtj-full", tmp_path / "gpt-j")
    with holding(host.lock) as holder:
        message = refusal("predict", "--config", tmp_path / "gpt-j", "a", status=3)
        assert message.startswith(f"error: the TPU is held by pid {holder.pid}") and "--devices cpu" in message
        output = follow(0, tmp_path).stdout
    assert f"kill {holder.pid}" in output
    check_tokens(output, cases)
    full, slim = ([*(tmp_path / name).glob("step_*/shard_*/*.npz")] for name in ("gpt-j", "gpt-j-slim"))
    assert len(full) == len(slim) == 8 * 16
    assert sum(path.stat().st_size for path in slim) < 0.4 * sum(path.stat().st_size for path in full)
    launch("doctor", "checkpoint", "--config", tmp_path / "gpt-j-slim")


@needs_shared
def test_a_keras_gpt2_from_2021(tmp_path):
    import gguf

    cases = original("gpt2-h5-2021-vocab50255", tmp_path / "gpt2-2021", "prompt")
    check_tokens(follow(1, tmp_path).stdout, cases)
    # test_convert.py has llama.cpp run this same conversion.
    assert len(gguf.GGUFReader(tmp_path / "story.gguf").fields["tokenizer.ggml.tokens"].data) == 50255


@needs_shared
@pytest.mark.hub
@pytest.mark.skipif(not find_spec("mesh_tensorflow"), reason="mesh-tensorflow is not installed")
def test_a_gpt_neo_config_for_256_chips(tmp_path):
    config = shutil.copytree(SHARED / "checkpoints/neo-mtf-vocab50257", tmp_path / "the-eye") / "config.json"
    pod = {key: NEO_2_7B[key] for key in ("mesh_shape", "layout", "model_path", "datasets")}
    write_json(config, json.loads(config.read_text()) | pod)
    (tmp_path / "prompt.txt").write_text("The keeper said")
    log = follow(2, tmp_path).stderr
    assert "mesh: data:1,model:1" in log and "verified: Mesh TensorFlow" in log
    (predictions,) = tmp_path.glob("predictions_*.txt")
    assert re.match(r"=+ SAMPLE 0 =+\nThe keeper said.{20}", predictions.read_text("utf-8"), re.DOTALL)
    assert json.loads((tmp_path / "here.json").read_text())["model_path"] == str(config.parent)


@needs_shared
@pytest.mark.parametrize("keys", ["plain", "base64"])
def test_orbax_on_another_mesh(tmp_path, keys):
    cases = original(f"orbax-{keys}-keys", tmp_path / "orbax-run")
    check_tokens(follow(3, tmp_path).stdout, cases)


@pytest.fixture
def named_files(tmp_path, monkeypatch):
    """What the examples name. A folder wins over the bundled model of its name."""
    monkeypatch.chdir(tmp_path)
    tiny = make_tiny(tmp_path / "my-model", "gpt_neo", vocab=3300, head_dim=8, context=1024)
    for name in ("gpt2", "gpt-neo-125m", "gpt-j-6b", "my-fine-tune", "old-run", "gpt2-2021"):
        (tmp_path / name).symlink_to(tiny.folder)
    save_adapter(tmp_path / "my-lora", random_lora(tiny)[0], base_model_name_or_path="../my-model")
    shutil.copy(make_tiny(tmp_path / "step_383500", "gptj").folder / "config.json", "6B.json")
    save_as_gpt_neo(make_tiny(tmp_path / "neo", "gpt_neo"), tmp_path / "GPT3_2-7B")
    write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}])
    (tmp_path / "book.txt").write_text("The keeper lit the lamp.")


def test_every_other_command(named_files):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"(scripts/)?launch [a-z]", line)]
    assert len(commands) > 15
    for words in commands:
        # These wait for a client, name another host, or are slow. Other tests run them.
        if {"serve", "bench", "--coordinator", "--verify"} & set(words) or any("://" in word for word in words):
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        else:
            result = CliRunner().invoke(app, words + ["a"] * (words[0] == "predict"), catch_exceptions=False)
            assert result.exit_code == 0, (words, result.output)


def test_every_python_example(named_files, capsys):
    examples = [block for page in PAGES for block in blocks(page, "python") if "import launcher" in block]
    assert len(examples) >= 3
    for code in examples:
        exec(code, {})
        assert capsys.readouterr().out


def test_shell_completion():
    asked = {"_LAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": "launch predict --prec", "COMP_CWORD": 2}
    assert launch(**asked).stdout.split() == ["--precision"]


def test_links_lead_somewhere():
    checked = 0
    for page in [*PAGES, ROOT / "docs/recipes.md"]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8", errors="replace"), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)], name
            checked += 1
    assert checked > 20
