"""`launch plan`."""

import json
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from launcher.cli import options as shared
from launcher.cli.console import log
from launcher.errors import InputError, LaunchError
from launcher.options import ModelOptions, RunOptions

_original_option = shared.group("The original tools")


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
        str,
        shared.device_option(
            metavar="WHICH", help="As for predict, or elsewhere: tpu-v3-8, h100:4, gpu-6GiB, cpu-16GiB."
        ),
    ] = "auto",
    mesh: shared.Mesh = None,
    batch: Annotated[
        int | None, shared.device_option(metavar="N", help="Sequences at once. Default: the config's, or 1.")
    ] = None,
    context: shared.Context = None,
    result_format: Annotated[Format, shared.output_option("--format", help="shell is for eval.")] = Format.text,
    output: Annotated[
        Path | None,
        shared.output_option(metavar="FILE", help="Write the config, changed so that its own tool runs it here."),
    ] = None,
    overwrite: Annotated[bool, shared.output_option("--overwrite", help="Replace the output file.")] = False,
    verify: Annotated[bool, _original_option("--verify", help="Have Mesh TensorFlow run the layout.")] = False,
    for_command: Annotated[
        str | None,
        _original_option(metavar="TEXT", help="Fail if this command of the original tool is known not to work."),
    ] = None,
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Choose a mesh, and rewrite a config for it."""
    from launcher.cli.plan_report import print_difference, print_plan
    from launcher.legacy.obstacles import find_obstacles
    from launcher.legacy.original_plan import OriginalPlan
    from launcher.legacy.rewriting import check_output, write_config
    from launcher.preflight.planning import Planning
    from launcher.preflight.stages import Preflight

    try:
        options = ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config)
        run = RunOptions(precision, devices, mesh, batch, context)
        planning = Planning(Preflight(options, run, weights_optional=True))
        original = OriginalPlan(planning)
        if output is not None:
            check_output(original, output.expanduser(), overwrite)
        facts = planning.facts() | original.facts()
        obstacles = find_obstacles(original, for_command or "")
        if original.mesh is not None:
            facts["original_obstacles"] = [obstacle.text for obstacle in obstacles]
        if result_format is Format.text:
            print_plan(planning, original)
        elif result_format is Format.json:
            print(json.dumps(facts, indent=2))
        planning.require_fit()
        if output is not None or for_command is not None:
            original.require_runs()
        certain = [obstacle.text for obstacle in obstacles if obstacle.is_certain]
        if for_command is not None and certain:
            raise InputError("\n".join(["the command would not work.", *certain]))
        if advice := planning.preflight.precision_advice:
            log.warning("%s", advice)
        for obstacle in obstacles:
            log.warning("%s", obstacle.text)
        if verify:
            log.info("%s", original.verify())
        if output is not None:
            before, after = write_config(original, output.expanduser(), overwrite)
            print_difference(before, after, to_stdout=result_format is Format.text)
        if result_format is Format.shell:
            print(*_exports(facts), sep="\n")
    except LaunchError:
        if result_format is Format.shell:
            print("false")  # eval "$(...)" would otherwise hide the failure
        raise


def _exports(facts: dict[str, Any]) -> list[str]:
    """The shell's `export` lines for a plan's facts."""
    values = {"mesh": "data:{data},model:{model}".format(**facts["mesh"])}
    for key in ("device_ids", "mesh_shape", "layout", "gpu_ids", "cores_per_replica", "tpu_size"):
        if key not in facts:
            continue
        if key == "device_ids":
            values[key] = ",".join(str(index) for index in facts[key])
        elif key == "gpu_ids":
            values[key] = " ".join(facts[key])
        else:
            values[key] = str(facts[key])
    return [f"export LAUNCH_{key.upper()}={shlex.quote(value)}" for key, value in values.items()]
