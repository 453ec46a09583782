"""The `launch` command."""

import sys

import typer

from launcher.cli.bench import bench
from launcher.cli.console import report_error, start_logging
from launcher.cli.doctor import doctor
from launcher.cli.predict import predict
from launcher.errors import LaunchError

app = typer.Typer(
    help="Run GPT-Neo, GPT-J and GPT-2 checkpoints on whatever devices this machine has.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (predict, doctor, bench):
    app.command()(command)


def main() -> None:
    start_logging()
    try:
        app(prog_name="launch")
    except LaunchError as error:
        report_error(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
        sys.exit(1)
    except Exception as error:
        report_error(f"{type(error).__name__}: {error}\nRun again with --verbose to see where.")
        sys.exit(1)
