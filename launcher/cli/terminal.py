"""Asks for prompts on a terminal, with editing, pastes of several lines, and history."""

import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterator

from launcher.cli.console import log
from launcher.cli.history import History

_CUE = "> "
_NEXT_CUE = ". "
_PASTE_SECONDS = 0.02  # nobody types this soon after Enter


def typed_prompts(history: History) -> Iterator[str]:
    """Each prompt that the user enters and that is not blank, until Ctrl-D."""
    with _output_on_terminal():
        remember = _start_editor()
    saved = history.load()
    for earlier in saved:
        remember(earlier)
    log.info("Type a prompt. A line that ends in \\ goes on. Ctrl-C stops a completion, and Ctrl-D ends.")
    if history.path:
        announce = log.info if saved else log.warning  # the first time, --quiet does not hide it
        announce("prompts are saved in %s, unless LAUNCH_HISTORY=off", history.path)
    previous = None
    while True:
        try:
            with _output_on_terminal():
                prompt = _read_prompt()
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            print("\n(Ctrl-D ends)", file=sys.stderr)
            continue
        if not prompt.strip():
            continue
        if prompt != previous:
            remember(prompt)
            history.add(prompt)
        previous = prompt
        yield prompt


def _start_editor() -> Callable[[str], None]:
    """Gives input() a line editor, if this Python has one. Returns the function that adds to its history."""
    try:
        import readline
    except ImportError:
        return lambda _prompt: None
    readline.set_auto_history(False)  # it would hold lines, not prompts
    if "libedit" not in (readline.__doc__ or ""):
        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste then waits for Enter; Python turns it off
        readline.parse_and_bind(r'"\e\C-m": "\C-v\C-j"')  # Alt-Enter starts a line
    return readline.add_history


def _read_prompt() -> str:
    """The lines up to one that neither ends in a backslash nor has more of a paste behind it."""
    lines = []
    line = input(_CUE)
    while True:
        if _is_more_waiting():
            lines.append(line)
        elif line.endswith("\\"):
            lines.append(line.removesuffix("\\"))
        else:
            # A copied paragraph often ends in a newline, which goes as a file's does.
            return "\n".join([*lines, line.removesuffix("\n")])
        line = input(_NEXT_CUE)


def _is_more_waiting() -> bool:
    """Whether a paste goes on, on a terminal or with an editor that does not mark pastes."""
    readable, _, _ = select.select([sys.stdin], [], [], _PASTE_SECONDS)
    return bool(readable)


@contextlib.contextmanager
def _output_on_terminal() -> Iterator[None]:
    """Lends standard output to the editor, which draws there. A redirected one must hold only results."""
    if sys.stdout.isatty():
        yield
        return
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(results, 1)
        os.close(results)
