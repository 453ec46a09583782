"""Turns a conversation into a prompt's token ids, with the model's chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from launcher.errors import InputError, Option
from launcher.tokenizer.control_tokens import ControlTokens
from launcher.tokenizer.encoding import require_unicode
from launcher.tokenizer.input_processor import PromptTooLong
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.vocabulary import Vocabulary
from launcher.util.limited import OverLimitError, run_limited

Message = Mapping[str, str]  # a role, which the caller has checked, and a client's texts by their keys

MOST_TEMPLATE_CHARACTERS = 100_000
_MOST_SECONDS = 1
_MOST_BYTES = 256 << 20
_CHILD = Path(__file__).with_name("chat_template_child.py")
# It follows a final message that is to be continued. Its space shows whether the template trims the message.
_CUT_MARK = "THE_REPLY_GOES_ON_FROM_HERE "


class NoChatTemplate(Exception):
    """The tokenizer's files have no chat template."""


class ChatTemplate:
    """A model's chat template. It is a stranger's code, so each use runs it in a child process."""

    def __init__(self, saved: SavedTokenizer, vocabulary: Vocabulary) -> None:
        """It raises NoChatTemplate, or an InputError for one that cannot be used."""
        self.source = _default_template(saved.chat_template())
        self._special_tokens = saved.special_tokens(vocabulary.end_tokens)
        self._control_tokens = ControlTokens(saved, vocabulary, self.source)

    def encode(
        self,
        messages: Sequence[Message],
        most_characters: int,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The ids of transformers' `apply_chat_template`, except that no message's text becomes a special token."""
        texts = [text for message in messages for key, text in message.items() if key != "role"]
        _require_short(sum(map(len, texts)), most_characters)
        for text in texts:
            require_unicode("a message", text)
        chats = [list(messages), [self._masked(message) for message in messages]]
        if continue_final_message:
            for chat in chats:
                chat[-1] = {**chat[-1], "content": chat[-1]["content"] + _CUT_MARK}
        rendered = self._render(chats, add_generation_prompt, most_characters)
        _require_short(max(map(len, rendered)), most_characters)
        if continue_final_message:
            rendered = [_before_cut_mark(text) for text in rendered]
        text, masked_text = rendered
        return self._control_tokens.encode(text, masked_text, texts)

    def _masked(self, message: Message) -> Message:
        return {key: text if key == "role" else self._control_tokens.mask(text) for key, text in message.items()}

    def _render(self, chats: list[list[Message]], add_generation_prompt: bool, most_characters: int) -> list[str]:
        variables = {"add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
        request = {
            "source": self.source,
            "variables": self._special_tokens | variables,
            "chats": chats,
            "most_characters": most_characters,
        }
        try:
            answer = run_limited(_CHILD, request, _MOST_SECONDS, _MOST_BYTES)
        except OverLimitError:
            raise InputError(
                f"the model's chat template takes over {_MOST_SECONDS} s or {_MOST_BYTES >> 20} MiB for these messages."
            ) from None
        if "refusal" in answer:
            raise InputError(f"the model's chat template refuses these messages: {answer['refusal']}")
        if "failure" in answer:
            raise InputError(f"the model's chat template fails with {answer['failure']}")
        return list(answer["texts"])


def _default_template(stored: object) -> str:
    """The template to use, of what a tokenizer's files hold: one text, or a list of named ones."""
    if not stored:
        raise NoChatTemplate
    if isinstance(stored, list):
        named = (entry for entry in stored if isinstance(entry, dict) and entry.get("name") == "default")
        stored = next(named, {}).get("template")
    elif isinstance(stored, dict):
        stored = stored.get("default")
    if not isinstance(stored, str):
        raise InputError("the model's chat template is not text, nor a list with one that is named 'default'.")
    if len(stored) > MOST_TEMPLATE_CHARACTERS:
        raise InputError(f"the model's chat template is over the limit of {MOST_TEMPLATE_CHARACTERS:,} characters.")
    return stored


def _require_short(characters: int, most: int) -> None:
    if characters > most:
        raise PromptTooLong(f"the messages come to over {most:,} characters, too many for the context. Send fewer.")


def _before_cut_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CUT_MARK.rstrip())
    if not mark:
        raise InputError(
            Option("continue_final_message"), " cannot be used, since the model's chat template alters that message."
        )
    return before if after.startswith(" ") else before.rstrip()
