"""`launch predict`: its options."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from launcher.cli import options as shared
from launcher.errors import InputError, brief
from launcher.options import ModelOptions, RunOptions
from launcher.sampling_params import DEFAULT_NEW_TOKENS, DEFAULT_TEMPERATURE, SamplingParams

_input = shared.prompt_option
_length = shared.group("Length and stopping")
_sampling = shared.sampling_option
_penalty = shared.group("Penalties and bans")
_search = shared.group("Beams and formats")
_result = shared.output_option


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"


def predict(
    config: shared.Config,
    text: Annotated[
        list[str] | None,
        Argument(metavar="[TEXT]...", help="Prompts. With none, piped input is the prompt, or a terminal asks."),
    ] = None,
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
        Path | None, _input(metavar="FILE", help='One prompt a line: plain text, or JSON such as {"prompt": "text"}.')
    ] = None,
    truncate: Annotated[bool, _input("--truncate", help="Keep the end of a prompt that is too long.")] = False,
    max_new_tokens: Annotated[
        int | None,
        _length(metavar="N", help=f"Default: the model's own or {DEFAULT_NEW_TOKENS}, as the context has room."),
    ] = None,
    min_new_tokens: Annotated[int | None, _length(metavar="N", help="Allow no end token before N tokens.")] = None,
    stop: Annotated[list[str] | None, _length(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    stop_token: Annotated[
        list[int] | None, _length(metavar="ID", help="End before this token. May be repeated.")
    ] = None,
    ignore_eos: Annotated[bool, _length("--ignore-eos", help="Go on past end-of-text.")] = False,
    temperature: Annotated[
        float | None, _sampling(metavar="T", help=f"0 is greedy. Default: the model's own, or {DEFAULT_TEMPERATURE}.")
    ] = None,
    top_k: Annotated[int | None, _sampling(metavar="K", help="Keep the K likeliest tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling(metavar="P", help="Keep the likeliest tokens that add up to P.")] = None,
    min_p: Annotated[
        float | None, _sampling(metavar="P", help="Keep tokens at least P times as likely as the likeliest.")
    ] = None,
    typical_p: Annotated[
        float | None, _sampling(metavar="P", help="Keep the most typical tokens that add up to P.")
    ] = None,
    seed: Annotated[int | None, _sampling(metavar="S", help="Makes sampling repeatable.")] = None,
    samples: Annotated[int | None, _sampling(metavar="N", help="Completions for each prompt.")] = None,
    no_speculation: Annotated[
        bool, _sampling("--no-speculation", help="Propose no draft tokens. Results are the same, and take less memory.")
    ] = False,
    repetition_penalty: Annotated[
        float | None, _penalty(metavar="R", help="Above 1, makes tokens already seen less likely.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _penalty(metavar="X", help="Take X from the logit of each token already generated.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, _penalty(metavar="X", help="Take X from a token's logit for each time it was generated.")
    ] = None,
    no_repeat_ngram: Annotated[int | None, _penalty(metavar="N", help="Let no N tokens in a row come twice.")] = None,
    ban: Annotated[
        list[str] | None, _penalty(metavar="TEXT", help="Forbid this text's sequence of tokens. May be repeated.")
    ] = None,
    logit_bias: Annotated[
        list[str] | None, _penalty(metavar="ID=X", help="Add X to this token's logit. May be repeated.")
    ] = None,
    beams: Annotated[int | None, _search(metavar="N", help="Search with N beams, in place of sampling.")] = None,
    length_penalty: Annotated[
        float | None, _search(metavar="X", help="Higher makes beams favour long completions. Default: 1.")
    ] = None,
    early_stopping: Annotated[
        bool, _search("--early-stopping", help="End a search once as many completions as beams have ended.")
    ] = False,
    json_schema: Annotated[Path | None, _search(metavar="FILE", help="Write JSON that fits this schema.")] = None,
    regex: Annotated[str | None, _search(metavar="PATTERN", help="Write text that matches this pattern.")] = None,
    logprobs: Annotated[bool, _result("--logprobs", help="Add each token's log-probability.")] = False,
    top_logprobs: Annotated[
        int | None, _result(metavar="N", help="Also list the N likeliest tokens at each position.")
    ] = None,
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
    quiet: shared.Quiet = False,
    verbose: shared.Verbose = False,
) -> None:
    """Continue prompts, or score them."""
    from launcher.cli.output import Output
    from launcher.cli.prediction import Prediction
    from launcher.preflight.stages import Preflight

    logprobs = logprobs or bool(top_logprobs)
    options = {
        "max_new_tokens": max_new_tokens,
        "min_new_tokens": min_new_tokens,
        "stop": stop or None,
        "stop_token": stop_token or None,
        "ignore_eos": ignore_eos,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "typical_p": typical_p,
        "seed": seed,
        "samples": samples,
        "no_speculation": no_speculation,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram": no_repeat_ngram,
        "ban": ban or None,
        "logit_bias": dict(map(_id_and_bias, logit_bias)) if logit_bias else None,
        "beams": beams,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping or None,
        "json_schema": _read_schema(json_schema) if json_schema else None,
        "regex": regex,
        "truncate": truncate,
        "logprobs": logprobs,
        "top_logprobs": top_logprobs,
    }
    SamplingParams.from_keywords(options)  # a mistyped one is refused before the model is looked for
    preflight = Preflight(
        ModelOptions(config, checkpoint, step, revision, tokenizer, adapter, generation_config),
        RunOptions(precision, devices, mesh, batch, context, wait, coordinator, processes, process_id),
    )
    needs_json = bool(prompts or logprobs or resume or (output and output.suffix == ".jsonl"))
    as_json = needs_json if result_format is None else result_format is Format.jsonl
    path = None if output is None or str(output) == "-" else output.expanduser()
    prediction = Prediction(preflight, options, Output(path, overwrite, resume), as_json)
    prediction.run(text or [], prompt, prompts)


def _id_and_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(
            f"--logit-bias is {brief(text)}, but it must be a token id and a number, such as 464=-2.5."
        ) from None


def _read_schema(path: Path) -> Any:
    from launcher.config.files import MOST_CONFIG_BYTES, read_mapping

    try:
        return read_mapping(path.expanduser(), MOST_CONFIG_BYTES)
    except InputError as error:
        raise InputError("--json-schema: ", *error.parts) from None
