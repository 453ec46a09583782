"""Checks a chat's messages, and has the model's template turn them into token ids."""

from typing import Any, NoReturn

from launcher.errors import brief
from launcher.server.bodies import Conversation
from launcher.server.errors import APIError, input_errors_named
from launcher.server.served_model import ServedModel
from launcher.tokenizer.chat_template import Message

MOST_MESSAGES = 1024
_CHARACTERS_A_TOKEN = 64  # as for a prompt
_MOST_CHARACTERS = 1_000_000
_ROLES = ("system", "developer", "user", "assistant")  # a template may build its special tokens from a role
_NOT_SHOWN = ("parsed", "annotations")  # a client's notes on an earlier reply


def encode_conversation(body: Conversation, served: ServedModel) -> list[int]:
    template = served.require_chat_template()
    if len(body.messages) > MOST_MESSAGES:
        raise APIError(413, f"there are over {MOST_MESSAGES:,} messages. Send fewer.", "messages")
    messages = [_message(f"messages[{index}]", entry, template.source) for index, entry in enumerate(body.messages)]
    continues = body.continue_final_message
    if continues and body.add_generation_prompt and "add_generation_prompt" in body.model_fields_set:
        message = "add_generation_prompt starts a new message, and continue_final_message does not. Give one."
        raise APIError(400, message, "add_generation_prompt")
    with input_errors_named({"continue_final_message": "continue_final_message"}, "messages"):
        return template.encode(
            messages,
            min(_MOST_CHARACTERS, _CHARACTERS_A_TOKEN * served.real_context),
            add_generation_prompt=body.add_generation_prompt and not continues,
            continue_final_message=continues,
        )


def _message(place: str, entry: Any, template: str) -> Message:
    if not isinstance(entry, dict):
        _refuse(place, entry, "an object with a role and a content")
    role = entry.get("role")
    if role not in _ROLES:
        _refuse(f"{place}.role", role, f"one of {', '.join(_ROLES)}")
    if role == "developer" and role not in template:  # OpenAI's newer name, which older templates would drop
        role = "system"
    for key, value in entry.items():
        if value and key not in ("role", "content", "name", *_NOT_SHOWN):
            message = f"{place} has {brief(key)}, but only role, content and name are supported."
            raise APIError(400, message, "messages", "unsupported_parameter")
    checked = {"role": role, "content": _text(f"{place}.content", entry.get("content"))}
    if entry.get("name") is not None:
        if not isinstance(entry["name"], str):
            _refuse(f"{place}.name", entry["name"], "text")
        checked["name"] = entry["name"]
    return checked


def _text(place: str, content: Any) -> str:
    """A message's text. Its parts are joined by line breaks, as vLLM joins them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        _refuse(place, content, "text, or a list of parts")
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            _refuse(f"{place}[{index}]", part, '{"type": "text", "text": ...}, since the model reads only text')
    return "\n".join(part["text"] for part in content)


def _refuse(place: str, value: Any, form: str) -> NoReturn:
    raise APIError(400, f"{place} is {brief(value)}, but it must be {form}.", "messages")
