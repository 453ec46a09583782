"""Removes the prefix that a model's names get from the module that a training loop wrapped it in."""

import logging
import re

from launcher.checkpoints.layouts.base import Stored
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

log = logging.getLogger(__name__)

_EMBEDDING = re.compile(r"(|.*?\.)((transformer\.)?wte|(gpt_neox\.)?embed_in)\.weight", re.DOTALL)


def without_prefix(stored: Stored) -> Stored:
    """The model's tensors under their own names. The prefix is what precedes the embedding's."""
    embeddings = {match[1]: name for name in stored if (match := _EMBEDDING.fullmatch(name))}
    if len(embeddings) > 1:
        first, second, *_ = embeddings
        raise InputError(
            f"{stored[embeddings[first]].file} holds {len(embeddings)} sets of weights, such as those under "
            f"{brief(first)} and {brief(second)}, and nothing says which is meant. Save only the tensors of one: load "
            "it with torch, and keep the names with that prefix."
        )
    prefix = next(iter(embeddings), "")
    if not prefix:
        return stored
    tensors = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    for name, tensor in stored.items():
        if name.startswith(prefix):
            continue
        if name in tensors:
            raise InputError(
                f"{tensor.file} has one tensor twice: {brief(name)} and {brief(prefix + name)}. Save only the model's."
            )
        if _may_be_a_weight(name, tensor):
            tensors[name] = tensor  # to be read as the head, or refused by name
        else:
            log.warning("skipping %s, which lies outside the model in %s", brief(name), tensor.file)
    return tensors


def _may_be_a_weight(name: str, tensor: Tensor) -> bool:
    """A wrapper's counters and a loss's class weights are not, but a matrix or a head of its own may be."""
    return len(tensor.shape) > 1 or "head" in name
