"""The model's tokenizer for clients, in vLLM's form, which lm-evaluation-harness uses."""

from typing import Any

from launcher.errors import brief
from launcher.server.bodies import DetokenizeBody, TokenizeBody, parse_body
from launcher.server.errors import APIError, input_errors_named
from launcher.server.served_model import ServedModel
from launcher.tokenizer.encoding import encode_text

MOST_CHARACTERS = 1_000_000  # the tokenizer takes some hundred bytes for each
MOST_TOKENS = 250_000  # decoding holds Python's lock


def tokenize(content: bytes, served: ServedModel) -> dict[str, Any]:
    """The response to `POST /tokenize`. The text need not fit in the context."""
    body = parse_body(TokenizeBody, content)
    if len(body.prompt) > MOST_CHARACTERS:
        raise APIError(413, f"prompt is over the limit of {MOST_CHARACTERS:,} characters. Split it.", "prompt")
    vocabulary = served.model.vocabulary
    with input_errors_named({}):
        tokenizer = vocabulary.require_tokenizer("/tokenize")
        start = list(vocabulary.start_tokens) if body.add_special_tokens else []
        tokens = start + encode_text(tokenizer, body.prompt)
    return {
        "count": len(tokens),
        "max_model_len": served.real_context,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.id_to_token, tokens)) if body.return_token_strs else None,
        "start_count": len(start),
    }


def detokenize(content: bytes, served: ServedModel) -> dict[str, Any]:
    """The response to `POST /detokenize`."""
    tokens = parse_body(DetokenizeBody, content).tokens
    if len(tokens) > MOST_TOKENS:
        raise APIError(413, f"tokens is over the limit of {MOST_TOKENS:,} ids. Split it.", "tokens")
    vocabulary = served.model.vocabulary
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocabulary.size:
            message = f"tokens has {brief(token)}, but the model's ids are 0 to {vocabulary.size - 1}."
            raise APIError(400, message, "tokens")
    with input_errors_named({}, "tokens"):
        tokenizer = vocabulary.require_tokenizer("/detokenize")
    return {"prompt": tokenizer.decode(tokens, skip_special_tokens=False)}


def tokenizer_info(served: ServedModel) -> dict[str, Any]:
    """The response to `GET /tokenizer_info`: some keys of a tokenizer_config.json."""
    vocabulary = served.model.vocabulary
    with input_errors_named({}, None):
        vocabulary.require_tokenizer("/tokenizer_info")
    assert served.saved_tokenizer is not None
    special = served.saved_tokenizer.special_tokens()
    if vocabulary.end_tokens:  # a vocabulary may come with no settings at all
        special.setdefault("eos_token", served.saved_tokenizer.tokenizer.id_to_token(vocabulary.end_tokens[0]) or "")
    return {
        "bos_token": None,
        "eos_token": None,
        "pad_token": None,
        **special,
        "model_max_length": served.real_context,
    }
