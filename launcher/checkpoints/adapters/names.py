"""peft's names for tensors, in an adapter's own file and in the state dict of a whole PeftModel."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

SOFT_PROMPT = "prompt_embeddings"
_PROMPT_ENCODER = re.compile(r"prompt_encoder\.[^.]+\.embedding\.weight")  # its name in a whole model
_WRAPPER = re.compile(r"(?:.*?\.)??base_model\.(?:model\.)?")
LOW_RANK = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
TRAINED_COPY = "modules_to_save"
ORIGINALS = ("base_layer", "original_module")  # where a wrapper keeps the base's own module


class Name(NamedTuple):
    """The parts of MODULE[.PART[.ADAPTER]][.LEAF]."""

    module: str  # as transformers names it
    part: str  # empty for a tensor that peft did not wrap
    adapter: str  # empty in an adapter's own file
    leaf: str


def parse_name(stored_name: str) -> Name:
    words = _unwrapped(stored_name).split(".")
    leaf = words.pop() if words[-1] in ("weight", "bias") else "weight"
    for place, word in enumerate(words):
        if word in (*LOW_RANK, TRAINED_COPY, *ORIGINALS):
            return Name(".".join(words[:place]), word, ".".join(words[place + 1 :]), leaf)
    return Name(".".join(words), "", "", leaf)


def adapter_part(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The adapter's tensors in a whole PeftModel's state dict. Any other state dict has none."""
    own = {}
    for name, tensor in stored.items():
        if _is_adapters(name):
            is_soft_prompt = _PROMPT_ENCODER.fullmatch(name)
            if is_soft_prompt and SOFT_PROMPT in own:
                raise several_adapters(name, tensor)
            own[SOFT_PROMPT if is_soft_prompt else name] = tensor
    return own


def base_part(stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A state dict without the adapter that it may hold, under transformers' names."""
    if not any(map(_is_adapters, stored)):
        return stored
    base = {}
    for stored_name, tensor in stored.items():
        if not _is_adapters(stored_name) and stored_name != "word_embeddings.weight":  # prompt tuning's alias of wte
            words = [word for word in _unwrapped(stored_name).split(".") if word not in ORIGINALS]
            base[".".join(words)] = tensor
    return base


def several_adapters(stored_name: str, tensor: Tensor) -> InputError:
    return InputError(
        f"{tensor.file} holds several adapters, as {brief(stored_name, 120)} shows, and nothing says which is meant. "
        "Save that one with peft's save_pretrained."
    )


def _is_adapters(stored_name: str) -> bool:
    return parse_name(stored_name).part in (*LOW_RANK, TRAINED_COPY) or bool(_PROMPT_ENCODER.fullmatch(stored_name))


def _unwrapped(stored_name: str) -> str:
    wrapper = _WRAPPER.match(stored_name)
    return stored_name[wrapper.end() :] if wrapper else stored_name
