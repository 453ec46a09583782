"""The model's tokenizer for clients, in vLLM's form, which lm-evaluation-harness uses."""

from typing import Any

from launcher.server.bodies import DetokenizeBody, TokenizeBody, TokenizeChatBody
from launcher.server.errors import APIError, input_errors_named
from launcher.server.json_bodies import json_object, parse_body, validated
from launcher.server.messages import encode_conversation
from launcher.server.served_model import ServedModel

MOST_CHARACTERS = 1_000_000  # the tokenizer takes some hundred bytes for each
MOST_TOKENS = 250_000  # decoding holds Python's lock


def tokenize(content: bytes, served: ServedModel) -> dict[str, Any]:
    """The response to `POST /tokenize`, for a text or for messages. They need not fit in the context."""
    given = json_object(content)
    with input_errors_named({}):
        tokenizer = served.model.vocabulary.require_tokenizer("/tokenize")
    body: TokenizeBody | TokenizeChatBody
    start_count = 0
    if "messages" in given:
        body = validated(TokenizeChatBody, given, {})
        tokens = encode_conversation(body, served)
    else:
        body = validated(TokenizeBody, given, {})
        if body.add_special_tokens:
            start_count = len(served.model.vocabulary.start_tokens)
        tokens = _encode_prompt(body, served)
    return {
        "count": len(tokens),
        "max_model_len": served.real_context,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.id_to_token, tokens)) if body.return_token_strs else None,
        "start_count": start_count,
    }


def _encode_prompt(body: TokenizeBody, served: ServedModel) -> list[int]:
    if len(body.prompt) > MOST_CHARACTERS:
        raise APIError(413, f"prompt is over the limit of {MOST_CHARACTERS:,} characters. Split it.", "prompt")
    with input_errors_named({}):
        return served.model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)


def detokenize(content: bytes, served: ServedModel) -> dict[str, Any]:
    """The response to `POST /detokenize`."""
    tokens = parse_body(DetokenizeBody, content).tokens
    if len(tokens) > MOST_TOKENS:
        raise APIError(413, f"tokens is over the limit of {MOST_TOKENS:,} ids. Split it.", "tokens")
    with input_errors_named({}, "tokens"):
        return {"prompt": served.model.tokenizer.decode(tokens)}


def tokenizer_info(served: ServedModel) -> dict[str, Any]:
    """The response to `GET /tokenizer_info`: some keys of a tokenizer_config.json."""
    vocabulary = served.model.vocabulary
    with input_errors_named({}, None):
        vocabulary.require_tokenizer("/tokenizer_info")
    assert served.saved_tokenizer is not None
    return {
        "bos_token": None,
        "eos_token": None,
        "pad_token": None,
        **served.saved_tokenizer.special_tokens(vocabulary.end_tokens),
        "chat_template": served.chat_template.source if served.chat_template else None,
        "model_max_length": served.real_context,
    }
