"""Commands that we print as advice, spelt so that they run as printed."""

import shlex
import shutil
import sys
from pathlib import Path


def pip(*arguments: str) -> str:
    """A pip command for the Python that is running, whichever is first on the PATH."""
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def launch(*arguments: object) -> str:
    """A `launch` command, with the program's path where it is not on the PATH, as in a clone."""
    program = "launch" if shutil.which("launch") else shutil.which("launch", path=Path(sys.executable).parent)
    return shlex.join([program or "launch", *map(str, arguments)])
