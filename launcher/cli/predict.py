"""`launch predict`: its options."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from launcher.cli import options as shared
from launcher.options import ModelOptions, RunOptions
from launcher.sampling_params import DEFAULT_NEW_TOKENS, DEFAULT_TEMPERATURE, SamplingParams

_input = partial(Option, rich_help_panel="Prompts")
_sampling = partial(Option, rich_help_panel="Sampling")
_result = partial(Option, rich_help_panel="Results")


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"


def predict(
    config: shared.Config,
    text: Annotated[list[str] | None, Argument(help="Prompts. With none, a terminal asks for them.")] = None,
    checkpoint: shared.Checkpoint = None,
    step: shared.Step = None,
    revision: shared.Revision = None,
    tokenizer: shared.Tokenizer = None,
    adapter: shared.Adapter = None,
    generation_config: shared.GenerationConfig = "auto",
    prompt: Annotated[
        Path | None, _input(metavar="FILE", help="A file that holds one prompt; - is standard input.")
    ] = None,
    prompts: Annotated[
        Path | None, _input(metavar="FILE", help='JSON lines: {"prompt": "text"} or {"prompt": [464, 3290]}.')
    ] = None,
    truncate: Annotated[bool, _input("--truncate", help="Keep the end of a prompt that is too long.")] = False,
    max_new_tokens: Annotated[
        int | None,
        _sampling(metavar="N", help=f"Default: the model's own or {DEFAULT_NEW_TOKENS}, as the context has room."),
    ] = None,
    temperature: Annotated[
        float | None, _sampling(metavar="T", help=f"0 is greedy. Default: the model's own, or {DEFAULT_TEMPERATURE}.")
    ] = None,
    top_k: Annotated[int | None, _sampling(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling(metavar="P", help="Keep the likeliest tokens that add up to P.")] = None,
    repetition_penalty: Annotated[
        float | None, _sampling(metavar="R", help="Above 1, makes tokens already seen less likely.")
    ] = None,
    seed: Annotated[int | None, _sampling(metavar="S", help="Makes sampling repeatable.")] = None,
    samples: Annotated[int | None, _sampling(metavar="N", help="Completions for each prompt.")] = None,
    stop: Annotated[list[str] | None, _sampling(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("--ignore-eos", help="Go on past end-of-text.")] = False,
    no_speculation: Annotated[
        bool, _sampling("--no-speculation", help="Propose no draft tokens. Results are the same, and take less memory.")
    ] = False,
    logprobs: Annotated[bool, _result("--logprobs", help="Add each token's log-probability.")] = False,
    result_format: Annotated[
        Format | None,
        _result("--format", help="Default: jsonl with --prompts, --logprobs or a .jsonl output, else text."),
    ] = None,
    output: Annotated[Path | None, _result(metavar="FILE", help="Write results here.")] = None,
    overwrite: Annotated[bool, _result("--overwrite", help="Replace the output file.")] = False,
    resume: Annotated[bool, _result("--resume", help="Go on from the results in the output file.")] = False,
    precision: shared.Precision = "auto",
    devices: shared.Devices = "auto",
    mesh: shared.Mesh = None,
    batch: shared.Batch = None,
    context: shared.Context = None,
    wait: shared.Wait = 0,
    coordinator: shared.Coordinator = None,
    processes: shared.Processes = None,
    process_id: shared.ProcessId = None,
    verbose: shared.Verbose = False,
) -> None:
    """Continue prompts, or score them."""
    from launcher.cli.output import Output
    from launcher.cli.prediction import Prediction
    from launcher.preflight.stages import Preflight

    options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "samples": samples,
        "stop": stop or None,
        "ignore_eos": ignore_eos,
        "truncate": truncate,
        "logprobs": logprobs,
        "no_speculation": no_speculation,
    }
    SamplingParams.from_keywords(options)  # a mistyped one is refused before any file is read
    preflight = Preflight(
        ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
        RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
    )
    needs_json = bool(prompts or logprobs or resume or (output and output.suffix == ".jsonl"))
    as_json = needs_json if result_format is None else result_format is Format.jsonl
    path = None if output is None or str(output) == "-" else output.expanduser()
    prediction = Prediction(preflight, options, Output(path, overwrite, resume), as_json)
    prediction.run(text or [], prompt, prompts)
