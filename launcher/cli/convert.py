"""`launch convert`."""

import math
import shutil
from dataclasses import replace
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from launcher.cli import options as shared
from launcher.cli.console import log, progress
from launcher.errors import InputError
from launcher.options import ModelOptions, RunOptions
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.checkpoints.writers.export import Export
    from launcher.preflight.stages import Preflight


class Target(StrEnum):
    """The modules of `launcher.checkpoints.writers`."""

    safetensors = "safetensors"
    gguf = "gguf"
    orbax = "orbax"
    mtj = "mtj"


def convert(
    config: shared.Config,
    to: Annotated[Target, shared.output_option(help="mtj is mesh-transformer-jax's slim layout.")],
    output: Annotated[Path, shared.output_option(metavar="PATH", help="A new folder, or for gguf a file.")],
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    overwrite: Annotated[bool, shared.output_option("--overwrite", help="Replace an earlier output.")] = False,
    dtype: Annotated[
        str | None,
        shared.output_option(
            metavar="TYPE", help="float32, bfloat16, float16, or for gguf q8_0. Default: round nothing."
        ),
    ] = None,
    shards: Annotated[
        int | None, shared.output_option(metavar="N", help="For mtj. Default: the source's count, or 8.")
    ] = None,
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Write a checkpoint in another format."""
    from launcher.checkpoints.checksum import checks_deferred
    from launcher.checkpoints.keeping import keeping_reads
    from launcher.checkpoints.writers.earlier import require_earlier_output
    from launcher.preflight.model_files import model_files
    from launcher.preflight.stages import Preflight
    from launcher.util.atomic_write import atomic_write, check_destination

    if shards is not None and to is not Target.mtj:
        raise InputError(f"--shards is for --to mtj, not {to}. Leave it out.")
    output = output.expanduser()
    writer = import_module(f"launcher.checkpoints.writers.{to}")
    options = ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config)
    preflight = Preflight(options, RunOptions())
    if any(output.resolve() == Path(text).expanduser().resolve() for text in (config, checkpoint, adapter) if text):
        raise InputError(f"--output {output} would replace the input. Name another.")
    # First, since --overwrite must be advised only where it is safe.
    require_earlier_output(output)
    check_destination(output, overwrite, ())
    with keeping_reads() as compared:
        export = _export_of(preflight, output.name, dtype and dtype.lower(), shards)
    if export.spec.virtual_tokens and to is not Target.safetensors:
        raise InputError(f"--to {to} cannot hold a soft prompt. Use --to safetensors, or launch predict as it is.")
    writer.check(export)
    check_destination(output, overwrite, model_files(preflight))
    _require_disk_space(export, dtype, output)

    log.info("converting %s to %s", preflight.source, to)
    total = _value_count(export)
    written = 0
    with progress("converting") as report, atomic_write(output, overwrite, require_earlier_output) as temporary:

        def count(values: int) -> None:
            nonlocal written
            written += values
            report(min(1, written / total))
            if written >= export.spec.vocab_size * export.spec.width:
                compared.clear()  # it was kept for the embedding, which comes first

        with checks_deferred():
            writer.write(replace(export, on_written=count), temporary)
    log.info("wrote %s", output)


def _value_count(export: "Export") -> int:
    return sum(math.prod(tensor.shape) for tensor in export.tensors.values())


def _require_disk_space(export: "Export", dtype: str | None, output: Path) -> None:
    if dtype:
        value_bytes = {"float32": 4, "q8_0": 1}.get(dtype, 2)
        needed = _value_count(export) * value_bytes
    else:
        needed = sum(tensor.nbytes for tensor in export.tensors.values())
    free = shutil.disk_usage(output.parent).free
    if needed > free:
        raise InputError(
            f"the output needs {format_bytes(needed)}, but its disk has {format_bytes(free)}. Name another."
        )


def _export_of(preflight: "Preflight", name: str, dtype: str | None, shards: int | None) -> "Export":
    """What the writer gets. An output head that only repeats the embedding is tied to it again."""
    from launcher.checkpoints.writers.export import Export
    from launcher.preflight.purposes import with_head_tied

    spec, tensors = with_head_tied(preflight)
    vocabulary = preflight.vocabulary
    if vocabulary.unread_file:
        log.warning("launch does not read %s, so the output has no tokenizer: copy its files", vocabulary.unread_file)
    checkpoint = preflight.source.checkpoint
    return Export(
        spec=spec,
        tensors=tensors,
        config=preflight.config,
        saved_tokenizer=preflight.saved_tokenizer,
        end_tokens=vocabulary.end_tokens,
        name=name,
        step=checkpoint.step,
        dtype=dtype,
        shards=checkpoint.shard_count if shards is None else shards,
        generation_config=preflight.generation_config,
    )
