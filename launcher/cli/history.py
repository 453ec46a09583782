"""The prompts that were typed in earlier runs, in a file that only their owner can read."""

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import TextIO

from launcher.cli.console import log
from launcher.errors import InputError, brief

MOST_ENTRIES = 500
MOST_CHARACTERS = 20_000  # a longer prompt is a pasted document, and is not saved


class History:
    """One JSON string a line, since a prompt may have several. A history that cannot be kept never stops a run."""

    def __init__(self) -> None:
        self.path = _history_path()

    def load(self) -> list[str]:
        """The saved prompts, oldest first. It drops the oldest from a file that has too many."""
        if self.path is None:
            return []
        try:
            with _opened(self.path) as file:
                file.seek(0)
                lines = file.readlines()
                if len(lines) > MOST_ENTRIES:
                    lines = lines[-MOST_ENTRIES:]
                    file.truncate(0)
                    file.writelines(lines)
        except OSError as error:
            self._give_up(error)
            return []
        return [prompt for prompt in map(_parsed, lines) if prompt]

    def add(self, prompt: str) -> None:
        if self.path is None or len(prompt) > MOST_CHARACTERS:
            return
        try:
            with _opened(self.path) as file:
                file.write(json.dumps(prompt) + "\n")
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        log.warning("prompts are not saved in %s: %s", self.path, error.strerror or error)
        self.path = None


def _history_path() -> Path | None:
    """The history's file, or None if none is to be kept."""
    setting = os.environ.get("LAUNCH_HISTORY") or "on"
    if setting == "off":
        return None
    if setting != "on":
        raise InputError(f"LAUNCH_HISTORY is {brief(setting)}, but it must be on or off.")
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(state), "launch", "history.jsonl")


def _opened(path: Path) -> TextIO:
    """The file, open for reading and appending."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    status = os.fstat(descriptor)
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if status.st_uid != os.getuid() or is_open_to_others or not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise OSError("it must be a file of your own, with mode 600")
    return open(descriptor, "a+", encoding="utf-8", errors="replace")


def _parsed(line: str) -> str | None:
    """A line's prompt, or None if the line is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        prompt = json.loads(line)
        if isinstance(prompt, str) and "\0" not in prompt:
            prompt.encode()  # the editor cannot take half a surrogate pair
            return prompt
    return None
