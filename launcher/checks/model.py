"""The named checks of a model, from headers alone. They run the code that a prediction runs."""

import math
from collections.abc import Callable

from launcher.checks.preflight import Preflight
from launcher.checks.result import Result
from launcher.devices.host import Host
from launcher.mesh.memory import format_bytes


def check_config(preflight: Preflight, _host: Host) -> Result:
    config = preflight.source.config
    spec = config.spec
    return Result(
        "ok", f"{spec.family}: {spec.layers} layers, {spec.heads} heads, width {spec.width}, context {spec.context}"
    )


def check_checkpoint(preflight: Preflight, _host: Host) -> Result:
    checkpoint = preflight.source.checkpoint
    if not checkpoint.is_on_disk():
        return Result(
            "warn", f"{checkpoint} is not downloaded, so it is unchecked", "# the first prediction fetches it"
        )
    tensors = preflight.tensors.values()
    size = sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
    return Result("ok", f"{checkpoint}: all {len(tensors)} tensors have the right shapes, {format_bytes(size)}")


def check_tokenizer(preflight: Preflight, _host: Host) -> Result:
    vocabulary = preflight.vocabulary
    if vocabulary.tokenizer is None:
        fix = "# name one with --tokenizer: gpt2, if the model kept GPT-2's"
        return Result("warn", "there is no tokenizer, so prompts must be token ids", fix)
    count = vocabulary.tokenizer.get_vocab_size()
    if count > vocabulary.size:
        summary = f"the tokenizer has {count} tokens and the model only {vocabulary.size}, so some text will be refused"
        return Result("warn", summary, "# name the one that the model was trained with, with --tokenizer")
    return Result("ok", f"{count} tokens, for the model's {vocabulary.size}")


def check_fit(preflight: Preflight, host: Host) -> Result:
    plan = preflight.plan_on(host, host.devices, longest=None, fetch=False)
    need = plan.smallest_need(plan.context)
    summary = (
        f"the full context takes {format_bytes(need)} of {format_bytes(plan.budget)} a device, on the mesh {plan.mesh}"
    )
    return (
        Result("ok", summary)
        if need <= plan.budget
        else Result("warn", summary, "# keep prompts short, or free some memory")
    )


MODEL_CHECKS: dict[str, Callable[[Preflight, Host], Result]] = {
    "config": check_config,
    "checkpoint": check_checkpoint,
    "tokenizer": check_tokenizer,
    "fit": check_fit,
}
