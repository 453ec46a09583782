"""`launch plan`."""

import json
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from launcher.cli import options as shared
from launcher.cli.console import log
from launcher.errors import InputError, LaunchError
from launcher.options import ModelOptions, RunOptions


class Format(StrEnum):
    text = "text"
    json = "json"
    shell = "shell"


def plan(
    config: shared.Config,
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    precision: shared.Precision = "auto",
    devices: Annotated[
        str, Option(metavar="WHICH", help="As for predict, or elsewhere: tpu-v3-8, h100:4, gpu-6GiB:1.")
    ] = "auto",
    mesh: shared.Mesh = None,
    batch: Annotated[int | None, Option(metavar="N", help="Sequences at once. Default: the config's, or 1.")] = None,
    context: shared.Context = None,
    result_format: Annotated[Format, Option("--format", help="shell is for eval.")] = Format.text,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the config, changed so that its own tool runs it here.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output file.")] = False,
    verify: Annotated[bool, Option("--verify", help="Have Mesh TensorFlow run the layout.")] = False,
    for_command: Annotated[
        str | None, Option(metavar="TEXT", help="Fail if this command of the original tool is known not to work.")
    ] = None,
    verbose: shared.Verbose = False,
) -> None:
    """Choose a mesh, and rewrite a config for it."""
    from launcher.cli.plan_report import print_difference, print_plan
    from launcher.legacy.obstacles import find_obstacles
    from launcher.legacy.planning import Planning
    from launcher.legacy.rewriting import check_output, write_config
    from launcher.preflight.stages import Preflight

    try:
        options = ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config)
        planning = Planning(Preflight(options, RunOptions(precision, devices, mesh, batch, context), True))
        if output is not None:
            check_output(planning, output.expanduser(), overwrite)
        facts, obstacles = planning.facts(), find_obstacles(planning, for_command or "")
        if planning.original is not None:
            facts["original_obstacles"] = [obstacle.text for obstacle in obstacles]
        if result_format is Format.text:
            print_plan(planning)
        elif result_format is Format.json:
            print(json.dumps(facts, indent=2))
        planning.require_fit()
        if output is not None or for_command is not None:
            planning.require_original_runs()
        if for_command is not None and (certain := [each.text for each in obstacles if each.is_certain]):
            raise InputError("\n".join(["the command would not work.", *certain]))
        for obstacle in obstacles:
            log.warning("%s", obstacle.text)
        if verify:
            log.info("%s", planning.verify())
        if output is not None:
            texts = write_config(planning, output.expanduser(), overwrite)
            print_difference(*texts, to_stdout=result_format is Format.text)
        if result_format is Format.shell:
            print(*_exports(facts), sep="\n")
    except LaunchError:
        if result_format is Format.shell:
            print("false")  # eval "$(...)" would otherwise hide the failure
        raise


def _exports(facts: dict[str, Any]) -> list[str]:
    values = {"mesh": "data:{data},model:{model}".format(**facts["mesh"])}
    for key in ("device_ids", "mesh_shape", "layout", "gpu_ids", "cores_per_replica", "tpu_size"):
        if key in facts:
            joiner = " " if key == "gpu_ids" else ","
            values[key] = joiner.join(map(str, facts[key])) if isinstance(facts[key], list) else str(facts[key])
    return [f"export LAUNCH_{key.upper()}={shlex.quote(value)}" for key, value in values.items()]
