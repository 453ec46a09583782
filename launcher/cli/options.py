"""The options that several commands share."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from typer import Option

from launcher.cli.console import be_quiet, be_verbose


def group(title: str) -> Callable[..., Any]:
    """An `Option` whose options are listed under this title in --help."""
    return partial(Option, rich_help_panel=title)


model_option = group("Model")
prompt_option = group("Prompts")
sampling_option = group("Sampling")
output_option = group("Output")
device_option = group("Devices and memory")
_host_option = group("Several hosts")

CONFIG = model_option(
    "--config",
    "--model",
    metavar="NAME|PATH",
    help="A bundled name (gpt-neo-125m, gpt-j-6b, gpt2, ...), a config file, a checkpoint folder or a hub id.",
)
Config = Annotated[str, CONFIG]
Checkpoint = Annotated[str | None, model_option(metavar="PATH", help="Weights to use in place of the config's own.")]
Step = Annotated[
    int | None, model_option(metavar="N", help="Which step of a training run. Default: the newest complete one.")
]
Revision = Annotated[str | None, model_option(metavar="NAME", help="A branch, tag or commit on the hub.")]
Tokenizer = Annotated[
    str | None, model_option(metavar="PATH", help="A tokenizer's file, folder, hub id or bundled name.")
]
Adapter = Annotated[
    str | None, model_option(metavar="PATH|HUB_ID|none", help="A PEFT adapter to apply, or none to apply none.")
]
GenerationConfig = Annotated[
    str, model_option(metavar="auto|none", help="none sets the model's own sampling settings aside.")
]
Precision = Annotated[
    str,
    device_option(metavar="TYPE", help="auto changes no weight; bfloat16, float16, int8 and int4 round them."),
]
Devices = Annotated[
    str,
    device_option(
        metavar="WHICH", help="auto, cpu, cpu:8 (virtual devices), gpu, gpu:0,1 (or 0,1 or device:GPU:0) or tpu."
    ),
]
Mesh = Annotated[str | None, device_option(metavar="SHAPE", help="Overrides the planner, as in data:2,model:4.")]
Batch = Annotated[
    int | None,
    device_option(metavar="N", help="The most sequences at once. Default: 16 a copy on the CPU, else 64."),
]
Context = Annotated[int | None, device_option(metavar="N", help="A context shorter than the model's own.")]
Wait = Annotated[float, device_option(metavar="SECONDS", help="Wait this long for a busy accelerator.")]
Coordinator = Annotated[
    str | None,
    _host_option(
        metavar="HOST:PORT",
        help="Process 0's address, the same for all. Enough by itself under Slurm, Open MPI or a TPU slice.",
    ),
]
Processes = Annotated[
    int | None,
    _host_option(metavar="N", help="Default: as Slurm, Open MPI or the TPU slice says. 1 runs alone."),
]
ProcessId = Annotated[int | None, _host_option(metavar="I", help="This one's number, from 0.")]


def _be_quiet(quiet: bool) -> None:
    if quiet:
        be_quiet()


def _be_verbose(verbose: bool) -> None:
    if verbose:
        be_verbose()


Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress, only notes and errors.", callback=_be_quiet)]
Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks.", callback=_be_verbose)]
