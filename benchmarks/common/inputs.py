"""The real models and the text that benchmarks run on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.options import ModelOptions, RunOptions
from launcher.preflight.stages import Preflight


def _preflight(model: str) -> Preflight:
    return Preflight(ModelOptions(model), RunOptions(devices="cpu"))


def folder_of(model: str) -> Path:
    any_tensor = next(iter(_preflight(model).tensors.values()))
    return any_tensor.file.parent


def tokenizer_of(model: str) -> Any:
    return _preflight(model).vocabulary.require_tokenizer("the benchmark")


def passages(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def token_stream(path: Path, model: str, *, from_end: bool = False) -> Iterator[int]:
    """The passages' tokens. Nothing was tuned on the last passages, which `from_end` puts first."""
    tokenizer = tokenizer_of(model)
    texts = reversed(passages(path)) if from_end else passages(path)
    return (token for text in texts for token in tokenizer.encode(text).ids)
