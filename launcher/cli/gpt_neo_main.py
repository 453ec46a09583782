"""A stand-in for gpt-neo's `main.py --predict`: it takes those flags, and writes that predictions file."""

import argparse
import itertools
import os
import re
from pathlib import Path

from launcher.cli.app import run_command
from launcher.cli.console import log, printable, progress
from launcher.cli.prompt_files import read_prompt_file
from launcher.devices.host import Host
from launcher.engine.startup import start_model
from launcher.errors import InputError, brief
from launcher.mesh.shapes import Work
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import check_devices
from launcher.preflight.stages import Preflight
from launcher.sampling_params import SamplingParams
from launcher.util.atomic_write import atomic_write, check_destination


def parse_arguments() -> argparse.Namespace:
    """With argparse, as the original: its flags take several values and may be abbreviated."""
    parser = argparse.ArgumentParser("gpt-neo-main", description=__doc__)
    parser.add_argument("--predict", action="store_true", required=True, help="launch does not train")
    parser.add_argument("--model", required=True, help="a config, or the name of one in ./configs")
    parser.add_argument("--prompt", type=Path, help="a text file; without one, the model starts a new document")
    parser.add_argument("--gpu_ids", nargs="+", default=[], help="such as device:GPU:0 device:GPU:1")
    parser.add_argument("--tpu", help="use this host's TPU, whatever its name")
    parser.add_argument("--entmax_sampling", action="store_true")
    parser.add_argument("--sacred_id", default="nosacred", help="goes into the output's name")
    parser.add_argument("--checkpoint", help="as for launch predict")
    parser.add_argument("--tokenizer", help="as for launch predict")
    for unused in ("--auto_layout", "--auto_layout_and_mesh_shape"):
        parser.add_argument(unused, action="store_true", help="ignored, as with the original's --predict")
    parser.add_argument("--steps_per_checkpoint", help="ignored")
    return parser.parse_args()


def requested_devices(gpu_ids: list[str]) -> str:
    named = [re.fullmatch(r"/?(?:device:)?(cpu|gpu):([0-9]+)", name.lower()) for name in gpu_ids]
    if None in named:
        raise InputError(
            f"--gpu_ids is {brief(' '.join(gpu_ids))}. Name devices as in device:GPU:0, with spaces between."
        )
    cards = list(dict.fromkeys(match[2] for match in named if match and match[1] == "gpu"))
    if named and not cards:
        return "cpu"
    if cards and not Host().accelerators:  # every recipe for the original says device:GPU:0, and it took the CPU too
        log.warning("this machine has no GPU: running on the CPU")
        return "cpu"
    return f"gpu:{','.join(cards)}" if cards else "auto"


def predict(arguments: argparse.Namespace) -> None:
    in_configs = f"configs/{arguments.model}.json"
    preflight = Preflight(
        ModelOptions(
            in_configs if os.path.isfile(in_configs) else arguments.model,
            arguments.checkpoint,
            tokenizer=arguments.tokenizer,
        ),
        RunOptions(devices="tpu" if arguments.tpu else requested_devices(arguments.gpu_ids), processes=1),
    )
    check_devices(preflight)
    fields, tokenizer = preflight.config.fields, preflight.vocabulary.require_tokenizer("the predictions file")
    # Unlike `launch predict`, the original keeps a file's last newline.
    text = read_prompt_file(arguments.prompt) if arguments.prompt else ""
    prompt = preflight.input_processor(SamplingParams(truncate=True)).encode(text)
    room, samples = preflight.context - len(prompt), preflight.config.batch
    count = min(room, fields.integer("predict_max_steps", room))
    output = Path(f"predictions_{arguments.sacred_id}_{preflight.source.checkpoint.step or 0}.txt")
    check_destination(output, True, [arguments.prompt])

    options = {"max_new_tokens": count, "samples": samples}
    if arguments.entmax_sampling:
        options |= {"entmax": True, "temperature": 1}
    model = start_model(preflight, Work(samples, len(prompt) + count), progress=progress, options=options)
    log.info("generating up to %d tokens, %d times", count, samples)
    start = [] if fields.flag("remove_partial_sequences", False) or not text else prompt
    report = "".join(
        f"{'=' * 40} SAMPLE {index} {'=' * 40}\n{tokenizer.decode(start + each.tokens, False)}\n{'=' * 80}\n"
        for index, each in enumerate(model.generate([prompt], **options))
    )
    if output.exists():  # the original would overwrite it
        kept = next(name for number in itertools.count(1) if not os.path.lexists(name := f"{output}.~{number}~"))
        output.rename(kept)
        log.warning("kept the earlier %s as %s", output, kept)
    with atomic_write(output, overwrite=False) as temporary:
        temporary.write_text(report, "utf-8")
    print(printable(report), end="")
    log.info("wrote %s", output)


if __name__ == "__main__":
    run_command(lambda: predict(parse_arguments()))
