"""Asks for prompts on a terminal."""

import contextlib
import sys
from collections.abc import Iterator


def typed_prompts() -> Iterator[str]:
    """Each line that the user types and that is not blank, until Ctrl-D."""
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() editing and history
    while True:
        try:
            line = _ask("> ")
        except EOFError:
            print(file=sys.stderr)
            return
        if line.strip():
            yield line


def _ask(cue: str) -> str:
    if sys.stdout.isatty():
        return input(cue)
    # input() would write the cue to standard output, which holds only results when it is a file.
    print(cue, end="", file=sys.stderr, flush=True)
    return input()
