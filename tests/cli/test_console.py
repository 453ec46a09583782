"""Help and messages: what they hold, where they break, and when they appear."""

import shlex
import subprocess
import sys

import pytest
import typer

from launcher.cli.app import app
from launcher.cli.wrapping import wrap
from tests.command import LAUNCH, environment, launch, launch_here
from tests.terminal import on_terminal

COMMANDS = typer.main.get_command(app).commands
# Progress is due after every step, as it is in a slow run.
SLOW = "from launcher.cli import app, console; console._SECONDS_BETWEEN_LINES = 0; app.main()"
GREEDY = ("--temperature", 0, "--max-new-tokens", 30, "--ignore-eos")


@pytest.mark.parametrize("columns", [40, 80])
@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_names_every_option_and_has_examples_that_parse(name, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    options, _, examples = launch_here(name, "--help").stdout.partition("Examples:\n")
    assert "<bool>" not in options
    assert all(len(line) <= columns or len(line.split()) <= 2 for line in options.splitlines())
    flags = {flag for parameter in COMMANDS[name].params for flag in parameter.opts if flag.startswith("-")}
    assert flags <= set(options.replace(",", " ").split())
    assert examples
    for example in examples.splitlines():
        program, command, *words = shlex.split(example.partition("<")[0])
        assert (program, command) == ("launch", name)
        COMMANDS[name].make_context(name, words)


def test_help_imports_nothing_heavy():
    script = "import sys, launcher.cli.app; print(*sys.modules)"
    imported = launch(start=[sys.executable, "-c", script]).stdout.split()
    assert not {"numpy", "jax", "numba", "tokenizers", "pydantic", "aiohttp", "rich"} & set(imported)


@pytest.mark.parametrize(
    "piece",
    [
        "/home/some-one/a-long-name/model.safetensors",
        "/home/me/my runs/run 1/my model.yaml",
        "`launch doctor --json`",
        "'a value of many words'",
        "--max-new-tokens",
        "run: /usr/bin/python -m pip install '.[mtf]'",
    ],
)
def test_what_a_user_would_copy_stays_on_one_line(piece):
    message = f"the model's own file isn't where it should be, so see {piece}"
    for width in range(10, 100):
        lines = wrap(message, width, "  ")
        assert any(piece.removeprefix("run: ") in line for line in lines)
        assert " ".join(lines).split() == message.split()
        assert all(len(line) <= width or line is lines[-1] for line in lines)


def test_a_usage_error_keeps_its_value_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    value = "/a/long-path" * 9
    message = launch_here("bench", "--config", "gpt2", value, status=2).stderr
    assert message.startswith("error: ")
    assert value in message
    assert message.endswith("See `launch bench --help`.\n")
    assert "\n  launch predict --config gpt2 " in launch_here("predict", "gpt2", "hello", status=2).stderr
    assert launch_here(status=2).stderr.startswith("Usage: launch")


def test_gpt_neos_flag_for_cards_gets_a_hint():
    assert "Use --devices" in launch_here("plan", "--gpu_ids=0", status=2).stderr


def test_quiet_leaves_results_notes_and_errors(tiny, tmp_path):
    assert launch_here("predict", "--config", tiny, "a", "--quiet").stderr == ""
    (tmp_path / "prompt").write_text("a ")
    noted = launch_here("predict", "--config", tiny, "--prompt", tmp_path / "prompt", "-q")
    assert noted.stdout
    assert [line[:5] for line in noted.stderr.splitlines()] == ["note:"]
    failed = launch_here("predict", "--config", tiny, "x" * 200, "--quiet", "--verbose", status=2)
    assert failed.stderr.startswith("error: prompt 1")
    assert "Traceback" in failed.stderr


def test_progress_never_cuts_into_a_text_in_the_same_pipe(tiny, model):
    command = map(str, [sys.executable, "-c", SLOW, "predict", "--config", tiny.folder, "a", "b", *GREEDY])
    both = subprocess.check_output(list(command), stderr=subprocess.STDOUT, env=environment()).decode()
    completions = model.generate(["a", "b"], temperature=0, max_new_tokens=30, ignore_eos=True)
    for number, completion in enumerate(completions, 1):
        assert f"\n--- prompt {number} ---\n{completion.text}\ngenerating: {50 * number}%\n" in both


def test_no_bar_is_drawn_over_a_text_that_a_pipe_brings_to_the_terminal(tiny, model):
    command = shlex.join(map(str, [*LAUNCH, "predict", "--config", tiny.folder, "a", *GREEDY]))
    with on_terminal("sh", "-c", f"{command} | tr -c '' x") as terminal:
        terminal.until("generating: 1 completion")
        assert "\x1b" not in terminal.until("tokens/s")


def test_a_message_waits_for_the_end_of_a_text_and_an_error_starts_a_line():
    script = """
import sys
from launcher.cli.app import run_command
from launcher.cli.console import clear_of, log, mark_text
def command():
    with clear_of(sys.stdout):
        print("one", end="", flush=True)
        mark_text(is_finished=False)
        log.warning("held")
        print(" two", end="", flush=True)
        raise OSError("failed")
run_command(command)
"""
    both = launch(start=["sh", "-c", '"$@" 2>&1', "sh", sys.executable, "-c", script], status=1).stdout
    assert both == "one two\nnote: held\nerror: failed.\n"
