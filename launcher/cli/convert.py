"""`launch convert`."""

import math
import re
import shutil
from dataclasses import replace
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from launcher.cli import options as shared
from launcher.cli.console import log, progress
from launcher.errors import InputError
from launcher.options import ModelOptions, RunOptions

if TYPE_CHECKING:
    from launcher.checkpoints.writers.export import Export
    from launcher.checks.preflight import Preflight

_OUR_NAMES = re.compile(
    r"(config|tokenizer|tokenizer_config|meta)\.json|model\.safetensors|step_\d+|_METADATA|(transformer|lm_head)\..+"
)


class Target(StrEnum):
    """The modules of `launcher.checkpoints.writers`."""

    safetensors = "safetensors"
    gguf = "gguf"
    orbax = "orbax"
    mtj = "mtj"


def convert(
    config: shared.Config,
    to: Annotated[Target, Option(help="mtj is mesh-transformer-jax's slim layout.")],
    output: Annotated[Path, Option(metavar="PATH", help="A new folder, or for gguf a file.")],
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier output.")] = False,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="float32, bfloat16, float16, or for gguf q8_0. Default: round nothing.")
    ] = None,
    shards: Annotated[int | None, Option(metavar="N", help="For mtj. Default: the source's count, or 8.")] = None,
    verbose: shared.Verbose = False,
) -> None:
    """Write a checkpoint in another format."""
    from launcher.checks.preflight import Preflight
    from launcher.drafts import check_destination, drafted
    from launcher.mesh.memory import format_bytes

    if shards is not None and to is not Target.mtj:
        raise InputError(f"--shards is for --to mtj, not {to}. Leave it out.")
    output, writer = output.expanduser(), import_module(f"launcher.checkpoints.writers.{to}")
    check_destination(output, overwrite, ())
    # --overwrite deletes a folder whole, so it may hold only what we write.
    for stranger in (child for child in output.glob("*") if not _OUR_NAMES.fullmatch(child.name)):
        raise InputError(f"{output} does not hold an earlier output alone: it has {stranger.name}. Name another.")
    preflight = Preflight(ModelOptions(config, checkpoint, step, revision, tokenizer), RunOptions())
    export = _export_of(preflight, output.name, dtype and dtype.lower(), shards)
    writer.check(export)
    named_tokenizer = Path(tokenizer).expanduser() if tokenizer else None
    files = {tensor.file for tensor in export.tensors.values()}
    check_destination(output, overwrite, [preflight.config.path, named_tokenizer, *files])
    total = sum(math.prod(tensor.shape) for tensor in export.tensors.values())
    least = (
        total * {"float32": 4, "q8_0": 1}.get(dtype, 2)
        if dtype
        else sum(each.nbytes for each in export.tensors.values())
    )
    if least > (free := shutil.disk_usage(output.parent).free):
        raise InputError(
            f"the output needs {format_bytes(least)}, but its disk has {format_bytes(free)}. Name another."
        )

    log.info("converting %s to %s", preflight.source.checkpoint, to)
    written = 0
    with progress("converting") as report, drafted(output, overwrite) as draft:

        def count(values: int) -> None:
            nonlocal written
            written += values
            report(min(1, written / total))

        writer.write(replace(export, on_written=count), draft)
    log.info("wrote %s", output)


def _export_of(preflight: "Preflight", name: str, dtype: str | None, shards: int | None) -> "Export":
    from launcher.checkpoints.tensor import same_values
    from launcher.checkpoints.writers.export import Export

    spec, tensors, vocabulary = preflight.spec, dict(preflight.tensors), preflight.vocabulary
    tables = (tensors[f"{table}.weight"].transposed() for table in ("head", "embedding"))
    if preflight.config.spec.tied_head and not spec.tied_head and same_values(*tables):
        spec = replace(spec, tied_head=True)
        del tensors["head.weight"]
    checkpoint = preflight.source.checkpoint
    return Export(
        spec, tensors, preflight.config, vocabulary.tokenizer, vocabulary.end_tokens, name, checkpoint.step, dtype,
        checkpoint.shard_count if shards is None else shards,
    )  # fmt: skip
