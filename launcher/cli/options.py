"""The options that several commands share."""

from typing import Annotated

from typer import Option

# The panels of --help.
_MODEL = "Model"
_RUN = "Devices and memory"
_HOSTS = "Several hosts"

CONFIG = Option(
    "--config",
    "--model",
    metavar="NAME|PATH",
    help="A bundled name (gpt-neo-125m, gpt-j-6b, gpt2, ...), a config file, a checkpoint folder or a hub id.",
    rich_help_panel=_MODEL,
)
Config = Annotated[str, CONFIG]
Checkpoint = Annotated[
    str | None,
    Option(metavar="PATH", help="Weights to use in place of the config's own.", rich_help_panel=_MODEL),
]
Step = Annotated[
    int | None,
    Option(metavar="N", help="Which step of a training run. Default: the newest complete one.", rich_help_panel=_MODEL),
]
Revision = Annotated[
    str | None, Option(metavar="NAME", help="A branch, tag or commit on the hub.", rich_help_panel=_MODEL)
]
Tokenizer = Annotated[
    str | None,
    Option(metavar="PATH", help="A tokenizer's file, folder, hub id or bundled name.", rich_help_panel=_MODEL),
]
Adapter = Annotated[
    str | None,
    Option(metavar="PATH|HUB_ID|none", help="A PEFT adapter to apply, or none to apply none.", rich_help_panel=_MODEL),
]
GenerationConfig = Annotated[
    str,
    Option(metavar="auto|none", help="none sets the model's own sampling settings aside.", rich_help_panel=_MODEL),
]
Precision = Annotated[
    str,
    Option(
        metavar="TYPE",
        help="auto changes no weight; bfloat16, float16, int8 and int4 round them.",
        rich_help_panel=_RUN,
    ),
]
Devices = Annotated[
    str,
    Option(metavar="WHICH", help="auto, cpu, cpu:8 (virtual devices), gpu, gpu:0,1 or tpu.", rich_help_panel=_RUN),
]
Mesh = Annotated[
    str | None, Option(metavar="SHAPE", help="Overrides the planner, as in data:2,model:4.", rich_help_panel=_RUN)
]
Batch = Annotated[
    int | None,
    Option(
        metavar="N", help="The most sequences at once. Default: 16 a copy on the CPU, else 64.", rich_help_panel=_RUN
    ),
]
Context = Annotated[
    int | None, Option(metavar="N", help="A context shorter than the model's own.", rich_help_panel=_RUN)
]
Wait = Annotated[float, Option(metavar="SECONDS", help="Wait this long for a busy accelerator.", rich_help_panel=_RUN)]
Coordinator = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Process 0's address, the same for all.", rich_help_panel=_HOSTS)
]
Processes = Annotated[
    int | None,
    Option(
        metavar="N", help="Default: as Slurm, Open MPI or the TPU slice says. 1 runs alone.", rich_help_panel=_HOSTS
    ),
]
ProcessId = Annotated[int | None, Option(metavar="I", help="This one's number, from 0.", rich_help_panel=_HOSTS)]


def _be_verbose(verbose: bool) -> None:
    if verbose:
        from launcher.cli.console import be_verbose

        be_verbose()


Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks.", callback=_be_verbose)]
