"""Whether a model has a tokenizer that fits its vocabulary."""

from typing import TYPE_CHECKING

from launcher.devices.host import Host
from launcher.doctor.result import Result

if TYPE_CHECKING:
    from launcher.preflight.stages import Preflight


def check(preflight: "Preflight", _host: Host) -> Result:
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
