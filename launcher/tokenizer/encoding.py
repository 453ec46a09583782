"""Turns a user's text into token ids."""

from tokenizers import Tokenizer

from launcher.errors import InputError, brief
from launcher.tokenizer.sentencepiece import AnyTokenizer


def encode_text(tokenizer: AnyTokenizer, text: str) -> list[int]:
    """The text's token ids, with no start token."""
    require_unicode("the prompt", text)
    try:
        if isinstance(tokenizer, Tokenizer):  # only its batch methods release Python's lock
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return tokenizer.encode(text, add_special_tokens=False).ids
    except Exception:  # tokenizers raises the bare class where a table has no unknown token
        stray = next((character for character in text if tokenizer.token_to_id(character) is None), None)
        if stray is None:
            raise
        raise InputError(f"the model has no token for the character {brief(stray)}. Leave it out.") from None


def require_unicode(subject: str, text: str) -> None:
    """Refuses a text with half of a surrogate pair, which JSON can hold."""
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"{subject} is not valid Unicode ({error}). Give it as UTF-8.") from None
