"""Runs `launch` as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
LAUNCH = [sys.executable, "-m", "launcher"]
# A command that imports JAX under this setting fails, which shows that an error came before any weight was read.
WITHOUT_JAX = "import sys; sys.modules['jax'] = None; from launcher.cli.app import main; main()"
_NOT_INHERITED = ("JAX_", "PYTHONDONTWRITEBYTECODE")  # without bytecode, every command would compile our source


def environment(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return {**inherited, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in settings.items()}}


def launch(*arguments, status=0, start=LAUNCH, stdin="", cwd=None, **settings):
    result = subprocess.run(
        [*start, *map(os.fspath, (str(word) if isinstance(word, int | float) else word for word in arguments))],
        input=stdin, capture_output=True, encoding="utf-8", env=environment(**settings), cwd=cwd, timeout=300,
        check=False,
    )  # fmt: skip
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
