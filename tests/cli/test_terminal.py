"""The loop that asks for prompts, on a real pseudo-terminal."""

import json
import subprocess
import sys

import pytest

from launcher.cli.history import MOST_CHARACTERS, MOST_ENTRIES, History
from launcher.errors import InputError
from tests.command import LAUNCH
from tests.terminal import on_terminal

ECHO = """
import json
from launcher.cli.history import History
from launcher.cli.terminal import typed_prompts
for prompt in typed_prompts(History()):
    print("got", json.dumps(prompt), "end", flush=True)
"""
UP = "\x1b[A"
EDITOR_IS_READY = "> "


def has_gnu_readline():
    readline = pytest.importorskip("readline")
    return "libedit" not in readline.__doc__


def entered(terminal, keys):
    terminal.until(EDITOR_IS_READY)
    terminal.type(keys)
    terminal.until("got ")
    return json.loads(terminal.until(" end"))


def end(terminal):
    terminal.until(EDITOR_IS_READY)
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The history's file."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "launch/history.jsonl"


def test_several_lines_make_one_prompt_and_a_later_run_recalls_it(saved):
    if not has_gnu_readline():
        pytest.skip("libedit does not mark pastes")
    with on_terminal(sys.executable, "-c", ECHO) as terminal:
        assert entered(terminal, "one\x1b\rtwo\r") == "one\ntwo"  # Alt-Enter
        assert entered(terminal, "not\rmarked\\\ras a paste\r") == "not\nmarked\\\nas a paste"
        terminal.until(EDITOR_IS_READY)
        terminal.type("thrown away")
        terminal.until("away")
        terminal.interrupt_editor()
        assert entered(terminal, "\x1b[200~é\\\r\r\tb\r\x1b[201~\r") == "é\\\n\n\tb"
        end(terminal)
    assert saved.stat().st_mode & 0o777 == 0o600
    assert saved.parent.stat().st_mode & 0o777 == 0o700
    with on_terminal(sys.executable, "-c", ECHO) as terminal:
        assert entered(terminal, 3 * UP + "!\r") == "one\ntwo!"
        assert entered(terminal, UP + "\r") == "one\ntwo!"
        end(terminal)
    assert len(History().load()) == 4


@pytest.mark.parametrize("start", ["", "import sys; sys.modules['readline'] = None"], ids=["editor", "no editor"])
def test_a_redirected_output_gets_only_results(saved, start):
    with on_terminal(sys.executable, "-c", start + ECHO, stdout=subprocess.PIPE, LAUNCH_HISTORY="off") as terminal:
        terminal.until(EDITOR_IS_READY)
        terminal.type("typed\\\r")
        terminal.until(". ")
        terminal.type("pasted\rlines\r")
        assert terminal.process.stdout.readline() == b'got "typed\\npasted\\nlines" end\n'
        end(terminal)
        assert terminal.process.stdout.read() == b""
    assert not saved.parent.exists()


def test_the_history_is_bounded_and_survives_damage(saved):
    history = History()
    prompts = [f"prompt\n{number}" for number in range(MOST_ENTRIES + 5)]
    for prompt in [*prompts, "x" * (MOST_CHARACTERS + 1)]:
        history.add(prompt)
    assert history.load() == prompts[5:]
    assert len(saved.read_text().splitlines()) == MOST_ENTRIES
    saved.write_bytes(b'"kept"\n"cut \xff\n[1]\n"\\ud800"\n"\\u0000"\n')
    assert history.load() == ["kept"]


@pytest.mark.parametrize("kind", ["readable", "link"])
def test_prompts_are_not_saved_where_others_might_read_them(saved, tmp_path, kind):
    saved.parent.mkdir()
    if kind == "link":
        (tmp_path / "notes").touch(0o600)
        saved.symlink_to(tmp_path / "notes")
    else:
        saved.touch()
        saved.chmod(0o644)
    history = History()
    history.add("secret")
    assert history.path is None
    assert saved.read_text() == ""


def test_a_mistyped_setting_is_not_taken_for_on(monkeypatch):
    monkeypatch.setenv("LAUNCH_HISTORY", "0")
    with pytest.raises(InputError, match="on or off"):
        History()


def test_predict_asks_for_prompts_and_shows_no_control_codes(tiny, saved):
    options = ("--temperature", 1e6, "--max-new-tokens", 80, "--samples", 30, "--seed", 0)
    with on_terminal(*LAUNCH, "predict", "--config", tiny.folder, *options, columns=40) as terminal:
        terminal.until("LAUNCH_HISTORY=off")
        terminal.until(EDITOR_IS_READY)
        terminal.type("x" * 200 + "\r")
        terminal.until("error:")
        message = terminal.until(EDITOR_IS_READY)
        assert "--truncate" in message
        assert max(map(len, message.splitlines())) <= 40
        terminal.type("hello\r")
        terminal.until("--- prompt 1")
        shown = terminal.until("tokens/s")
        assert "\\x1b" in shown
        assert "\x1b" not in shown.replace("\x1b[2mhello\x1b[0m", "")
        end(terminal)
    assert History().load() == ["x" * 200, "hello"]
