"""The `launch` command."""

import os
import sys
import time
from collections.abc import Callable

import typer

from launcher.cli.bench import bench
from launcher.cli.console import report_error, start_logging
from launcher.cli.convert import convert
from launcher.cli.doctor import doctor
from launcher.cli.plan import plan
from launcher.cli.predict import predict
from launcher.cli.serve import serve
from launcher.errors import LaunchError

app = typer.Typer(
    help="Run GPT-Neo, GPT-J and GPT-2 checkpoints on whatever devices this machine has.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (predict, doctor, plan, convert, serve, bench):
    app.command()(command)


def main() -> None:
    run_command(lambda: app(prog_name="launch"))


def run_command(command: Callable[[], object]) -> None:
    """Turns errors into one message and an exit status."""
    start_logging()
    status: object = 0
    try:
        command()
    except SystemExit as ending:
        status = ending.code
    except KeyboardInterrupt:
        status = 130
    except LaunchError as error:
        report_error(str(error))
        status = error.exit_status
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
        status = 1
    except Exception as error:
        report_error(f"{type(error).__name__}: {error}\nRun again with --verbose to see where.")
        status = 1
    if status and (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        # An orderly end would wait for processes that are gone or still working. The pause lets them report first.
        time.sleep(1)
        os._exit(status if isinstance(status, int) else 1)
    raise SystemExit(status)
