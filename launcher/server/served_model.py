"""A loaded model, with what only the server needs to know of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.mesh.shapes import Work
from launcher.tokenizer.loading import SavedTokenizer

if TYPE_CHECKING:
    from launcher.engine.model import Model


@dataclass(frozen=True)
class ServedModel:
    model: "Model"
    name: str  # as clients know it
    work: Work  # that its engine is made for
    saved_tokenizer: SavedTokenizer | None

    @property
    def real_context(self) -> int:
        """The positions that a soft prompt leaves for a request's tokens."""
        return self.model.plan.demand.context - self.model.vocabulary.virtual_tokens
