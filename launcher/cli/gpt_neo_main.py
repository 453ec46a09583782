"""A stand-in for gpt-neo's `main.py --predict`: it takes those flags, and writes that predictions file."""

import argparse
from pathlib import Path

from launcher.cli.app import run_command
from launcher.cli.console import log, printable, progress
from launcher.cli.prompt_files import read_prompt_file
from launcher.engine.startup import start_model
from launcher.legacy.gpt_neo_predict import Prediction, named_config, requested_devices, write_predictions
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import check_devices
from launcher.preflight.stages import Preflight
from launcher.util.atomic_write import check_destination


def parse_arguments() -> argparse.Namespace:
    """The original's flags. They need argparse, since they take several values and may be abbreviated."""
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


def predict(arguments: argparse.Namespace) -> None:
    model_options = ModelOptions(named_config(arguments.model), arguments.checkpoint, tokenizer=arguments.tokenizer)
    run_options = RunOptions(devices=requested_devices(arguments.gpu_ids, arguments.tpu), processes=1)
    preflight = Preflight(model_options, run_options)
    check_devices(preflight)
    # Unlike `launch predict`, the original keeps a file's last newline.
    text = read_prompt_file(arguments.prompt) if arguments.prompt else ""
    prediction = Prediction.of(preflight, text, arguments.entmax_sampling)
    output = prediction.output_path(arguments.sacred_id)
    check_destination(output, overwrite=True, inputs=[arguments.prompt])

    model = start_model(preflight, prediction.work, progress=progress, options=prediction.options)
    log.info("generating up to %d tokens, %d times", prediction.max_new_tokens, prediction.samples)
    results = model.generate([prediction.prompt], **prediction.options)
    report = prediction.report(result.tokens for result in results)
    write_predictions(output, report)
    print(printable(report), end="")
    log.info("wrote %s", output)


if __name__ == "__main__":
    run_command(lambda: predict(parse_arguments()))
