"""A loaded model, with what only the server needs to know of it."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING

from launcher.errors import InputError
from launcher.mesh.shapes import Work
from launcher.server.errors import APIError
from launcher.server.token_names import TokenNames
from launcher.tokenizer.chat_template import ChatTemplate, NoChatTemplate
from launcher.tokenizer.detokenizer import drops_first_space
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.token_text import TokenText

if TYPE_CHECKING:
    from launcher.engine.model import Model

log = logging.getLogger(__name__)


class ServedModel:
    """A model that clients know as `name`, and whose engine is made for `work`."""

    def __init__(self, model: "Model", name: str, work: Work, saved_tokenizer: SavedTokenizer | None) -> None:
        self.model = model
        self.name = name
        self.work = work
        self.saved_tokenizer = saved_tokenizer
        self.token_names = TokenNames(model.vocabulary.tokenizer)
        self.chat_template: ChatTemplate | None = None
        self._why_no_chat = "the model has no chat template, so it was probably not trained to chat."
        try:
            if saved_tokenizer:
                self.chat_template = ChatTemplate(saved_tokenizer, model.vocabulary)
        except NoChatTemplate:
            pass
        except InputError as error:  # completions still work
            log.warning("chat is off: %s", error)
            self._why_no_chat = "the model's chat template cannot be used. The server's log says why."

    @property
    def real_context(self) -> int:
        """The positions that a soft prompt leaves for a request's tokens."""
        return self.model.plan.demand.context - self.model.vocabulary.virtual_tokens

    @cached_property
    def special_texts(self) -> dict[int, str]:
        """The text of each special token, by its id."""
        tokenizer = self.model.vocabulary.tokenizer
        added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def token_text(self) -> TokenText:
        return TokenText(self.model.vocabulary.require_tokenizer("chat"))

    @cached_property
    def drops_first_space(self) -> bool:
        return drops_first_space(self.model.vocabulary.require_tokenizer("chat"))

    def require_chat_template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise APIError(400, f"{self._why_no_chat} Use POST /v1/completions.", "messages", "no_chat_template")
        return self.chat_template
