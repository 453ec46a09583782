"""Runs `launch` as a user does, in a process of its own, or more cheaply in this one."""

import contextlib
import io
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from tests.fork_server import SECONDS, ForkServer

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
LAUNCH = [sys.executable, "-m", "launcher"]
# A command that imports JAX under this setting fails, which shows that an error came before any weight was read.
WITHOUT_JAX = "import sys; sys.modules['jax'] = None; from launcher.cli.app import main; main()"
_NOT_INHERITED = ("JAX_", "PYTHONDONTWRITEBYTECODE")  # without bytecode, every command would compile our source


def environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return {**inherited, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in settings.items()}}


_FORK_SERVER = ForkServer(environment())


def launch(*arguments, status=0, start=LAUNCH, stdin="", cwd=None, limits=(), **settings):
    """The finished command. `limits` are pairs of a resource and its cap."""
    words = _words(arguments)
    variables = environment(**settings)
    without_jax = start == [sys.executable, "-c", WITHOUT_JAX]
    result = None
    if start == LAUNCH or without_jax:
        result = _FORK_SERVER.run(words, variables, stdin, cwd, without_jax, limits)
    if result is None:
        assert not limits, "only a forked command takes limits"
        run = partial(subprocess.run, capture_output=True, encoding="utf-8", timeout=SECONDS)
        result = run([*start, *words], input=stdin, env=variables, cwd=cwd)
    return _checked(result, arguments, status)


def launch_here(*arguments, status=0):
    """The finished command, run in this process, where JAX has started and the kernels are loaded."""
    from launcher.cli.app import main
    from launcher.cli.console import log

    stdout = io.StringIO(newline=None)
    stderr = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["launch", *_words(arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=log.propagate, level=log.level),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    log.setLevel(log.level)  # loggers remember which levels were on
    result = subprocess.CompletedProcess(arguments, ending.value.code or 0, stdout.getvalue(), stderr.getvalue())
    return _checked(result, arguments, status)


def _words(arguments):
    return [str(word) if isinstance(word, int | float) else os.fsdecode(word) for word in arguments]


def _checked(result, arguments, status):
    assert status is None or result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr or "--verbose" in arguments
    return result


def refusal(*arguments, status=2, **settings):
    """The message of a command that must stop before JAX starts."""
    result = launch(*arguments, status=status, start=[sys.executable, "-c", WITHOUT_JAX], **settings)
    assert result.stdout == ""
    return result.stderr


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path
