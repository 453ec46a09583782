"""What a weight file says about its model, beside the tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from launcher.checkpoints.remote import AnyPath
from launcher.config.fields import Config

MOST_TOKENS = 1 << 20
MOST_TOKEN_BYTES = 1024


@dataclass(frozen=True)
class TokenBytes:
    """A byte-level BPE vocabulary as each token's bytes, by id, with no merges."""

    tokens: Sequence[bytes]


@dataclass(frozen=True)
class BpeTables:
    """A byte-level BPE tokenizer, spelt as in vocab.json and merges.txt."""

    tokens: Sequence[str]  # by id
    merges: Sequence[str]
    added: Mapping[int, bool]  # the ids that are matched whole, and whether each is special
    settings: Mapping[str, Any] = field(default_factory=dict)  # as in tokenizer_config.json


@dataclass(frozen=True)
class Description:
    config: Config
    tokenizer: TokenBytes | BpeTables | AnyPath | None = None  # a path is that of the tool's own file
