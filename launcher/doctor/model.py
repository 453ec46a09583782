"""The named checks of a model, from headers alone. They run the code that a prediction runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.memory import fit_on
from launcher.doctor.result import Result
from launcher.mesh.planner import rank_meshes
from launcher.mesh.shapes import Work
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def check_config(preflight: "Preflight", _host: Host) -> Result:
    spec = preflight.config.spec
    return Result(
        "ok", f"{spec.family}: {spec.layers} layers, {spec.heads} heads, width {spec.width}, context {spec.context}"
    )


def check_checkpoint(preflight: "Preflight", _host: Host) -> Result:
    checkpoint = preflight.source.checkpoint
    preflight.sampling_defaults  # noqa: B018 - it lies with the weights, and a prediction would refuse it
    if not checkpoint.is_downloaded():
        return Result(
            "warn", f"{checkpoint} is not downloaded, so it is unchecked", "# the first prediction fetches it"
        )
    tensors = preflight.tensors.values()
    size = sum(tensor.nbytes for tensor in tensors)
    return Result("ok", f"{checkpoint}: all {len(tensors)} tensors have the right shapes, {format_bytes(size)}")


def check_tokenizer(preflight: "Preflight", _host: Host) -> Result:
    vocabulary = preflight.vocabulary
    if vocabulary.unread_file:
        summary = f"launch does not read {vocabulary.unread_file}, so prompts must be token ids"
        return Result("warn", summary, "# give it as a tokenizer.json, with --tokenizer")
    if vocabulary.tokenizer is None:
        fix = "# name one with --tokenizer: gpt2, if the model kept GPT-2's"
        return Result("warn", "there is no tokenizer, so prompts must be token ids", fix)
    count = vocabulary.tokenizer.get_vocab_size()
    if count > vocabulary.size:
        summary = f"the tokenizer has {count} tokens and the model only {vocabulary.size}, so some text will be refused"
        return Result("warn", summary, "# name the one that the model was trained with, with --tokenizer")
    return Result("ok", f"{count} tokens, for the model's {vocabulary.size}")


def check_fit(preflight: "Preflight", host: Host) -> Result:
    demand = preflight.demand(Work(1, preflight.context), fetch=False)
    fit_on(host, host.devices, replace(demand, work=Work(1, 1)))
    best = rank_meshes(demand, host.devices)[0]
    need, budget = format_bytes(best.memory.total), format_bytes(best.plan.budget)
    summary = f"the full context takes {need} of {budget} a device, on the mesh {best.plan.mesh}"
    return (
        Result("warn", summary, "# keep prompts short, or free some memory")
        if best.shortfall
        else Result("ok", summary)
    )


MODEL_CHECKS: dict[str, Callable[["Preflight", Host], Result]] = {
    "config": check_config,
    "checkpoint": check_checkpoint,
    "tokenizer": check_tokenizer,
    "fit": check_fit,
}
