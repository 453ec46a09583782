"""The `launch` command."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Annotated, Any, NoReturn

import typer

from launcher.cli.bench import bench
from launcher.cli.console import report_error, start_logging
from launcher.cli.convert import convert
from launcher.cli.doctor import doctor
from launcher.cli.help_text import Command, Group
from launcher.cli.plan import plan
from launcher.cli.predict import predict
from launcher.cli.score import score
from launcher.cli.serve import serve
from launcher.devices.memory_cap import shortage_explained
from launcher.errors import InputError, LaunchError, as_flag
from launcher.util.interrupts import INTERRUPTED, orderly_interrupts

_UsageError: Any = typer.BadParameter.__base__  # typer does not export it, and has moved it between versions

# Each command, with the examples that end its help.
_COMMANDS: dict[Callable[..., None], list[str]] = {
    predict: [
        'launch predict --config gpt2 "Once upon a time" --temperature 0.7',
        "launch predict --config gpt2 --quiet < opening.txt",
        "launch predict --config gpt2 --prompts in.jsonl --output out.jsonl --resume",
    ],
    score: ["launch score --config gpt2 book.txt", "launch score --config gpt2 book.txt --against int8"],
    serve: ["launch serve --config gpt-neo-125m --port 8000"],
    doctor: ["launch doctor", "launch doctor --config ./my-fine-tune"],
    plan: ["launch plan --config gpt-j-6b --devices t4:2"],
    convert: ["launch convert --config ./my-fine-tune --to gguf --output model.gguf"],
    bench: ["launch bench --config gpt2 --precision int8"],
}

app = typer.Typer(
    cls=Group,
    help="Run GPT-Neo, GPT-J and GPT-2 checkpoints on whatever devices this machine has.",
    epilog='launch predict --config gpt2 "Once upon a time"\nlaunch predict --help',
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, examples in _COMMANDS.items():
    app.command(cls=Command, epilog="\n".join(examples))(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"launch {version('mesh-launcher')}")
        raise typer.Exit


@app.callback()
def _own_options(
    _version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    run_command(_launch)


def _launch() -> None:
    before_prompts = takewhile(lambda word: word != "--", sys.argv[1:])
    flags = {word.partition("=")[0] for word in before_prompts}
    if flags & {"--gpu_ids", "--gpu-ids"}:
        raise InputError(
            "--gpu_ids is gpt-neo's flag. Use --devices, as in --devices device:GPU:0 or --devices 0,1. "
            "scripts/gpt-neo-main takes all of main.py's flags."
        )
    try:
        status = app(prog_name="launch", standalone_mode=False)
    except _UsageError as error:
        if not sys.argv[1:]:  # the message is the help
            error.show()
            raise SystemExit(InputError.exit_status) from None
        raise InputError(_usage_message(error)) from None
    raise SystemExit(status or 0)


def _usage_message(error: Any) -> str:
    """Typer's complaint, and the way on."""
    complaint: str = error.format_message().replace("\n\t", " ")  # it lists choices one to a line
    if error.ctx is None:
        return complaint
    lines = [complaint, f"See `{error.ctx.command_path} --help`."]
    if complaint.startswith("Missing"):
        example = error.ctx.command.epilog.splitlines()[0]
        lines[-1] += " For example:"
        lines.append(f"  {example}")
    return "\n".join(lines)


def run_command(command: Callable[[], object]) -> None:
    """Runs a command, and turns its errors into one message and an exit status."""
    start_logging()
    status: object = 0
    try:
        with orderly_interrupts(), shortage_explained():
            command()
    except SystemExit as ending:
        status = ending.code
    except KeyboardInterrupt:
        status = INTERRUPTED
    except LaunchError as error:
        report_error(error.message(as_flag))
        status = error.exit_status
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
        status = 1
    except Exception as error:
        report_error(f"{type(error).__name__}: {error}\nRun again with --verbose to see where.")
        status = 1
    _exit(status)


def _exit(status: object) -> NoReturn:
    """Ends the process, abruptly where an orderly end would hang or crash."""
    jax = sys.modules.get("jax")
    if status and jax and jax.distributed.is_initialized():
        # An orderly end would wait for processes that are gone or still working. The pause lets them report first.
        time.sleep(1)
        os._exit(status if isinstance(status, int) else 1)
    if status == INTERRUPTED and "jax" in sys.modules:
        # XLA may still be compiling in a thread, which an orderly end would crash.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(INTERRUPTED)
    raise SystemExit(status)
