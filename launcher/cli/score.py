"""`launch score`: its options."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument

from launcher.cli import options as shared
from launcher.options import ModelOptions, RunOptions

_scoring = shared.group("Scoring")


class Format(StrEnum):
    text = "text"
    json = "json"


def score(
    config: shared.Config,
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="UTF-8 texts, each one document; - is standard input.")
    ],
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    stride: Annotated[
        int | None, _scoring(metavar="N", help="Tokens by which the window moves. Default: half the context.")
    ] = None,
    against: Annotated[
        str | None, _scoring(metavar="PRECISION", help="Run at this precision too, and compare the two.")
    ] = None,
    result_format: Annotated[Format, shared.output_option("--format", help="A table, or one object.")] = Format.text,
    precision: shared.Precision = "auto",
    devices: shared.Devices = "auto",
    mesh: shared.Mesh = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    wait: shared.Wait = 0,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Measure the perplexity of text files."""
    from launcher.cli.scoring import run_scoring

    model = ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config)
    run = RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id)
    run_scoring(model, run, files, stride, against, as_json=result_format is Format.json)
