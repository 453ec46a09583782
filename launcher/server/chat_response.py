"""Writes chat completions in OpenAI's form."""

from typing import Any

from launcher.engine.outputs import CompletionDelta, TokenScore
from launcher.server.bodies import ChatBody
from launcher.server.response import Response


class ChatResponse(Response):
    """The response to `POST /v1/chat/completions`."""

    ID_PREFIX = "chatcmpl"
    WHOLE_OBJECT = "chat.completion"
    EVENT_OBJECT = "chat.completion.chunk"

    def opening_events(self) -> list[dict[str, Any]]:
        """Each choice's role. OpenAI's client needs the choices to begin in order, and their tokens come in any."""
        empty = {"delta": _message(""), "logprobs": None, "finish_reason": None}
        choices = [{"index": index, **empty} for index in range(len(self._sequences))]
        return [{**self._head, "choices": [choice], "usage": None} for choice in choices]

    def _choice(self, index: int, delta: CompletionDelta, is_first: bool) -> dict[str, Any]:
        request = self._request
        text = delta.text
        if is_first and self._starts_with_word_mark():
            text = text.removeprefix(" ")
        logprobs = None
        if request.processor.params.logprobs:
            logprobs = {"content": [self._logprobs(score) for score in delta.scores], "refusal": None}
        if request.body.stream:
            return {"delta": {"content": text}, "logprobs": logprobs}
        return {"message": _message(text), "logprobs": logprobs}

    def _starts_with_word_mark(self) -> bool:
        """Whether a reply's first space only marks the start of a word, as with SentencePiece, and so is no text."""
        body = self._request.body
        assert isinstance(body, ChatBody)
        return self._served.drops_first_space and not (body.continue_final_message or body.has_grammar)

    def _logprobs(self, score: TokenScore) -> dict[str, Any]:
        params = self._request.processor.params
        likeliest = zip(score.likeliest[: params.top_logprobs], score.their_logprobs, strict=False)
        return {
            **self._entry(score.token, score.logprob),
            "top_logprobs": [self._entry(token, logprob) for token, logprob in likeliest],
        }

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        """A token with the bytes that it adds to a reply."""
        content = b"" if token in self._skipped else self._served.token_text.bytes_of(token)
        return {"token": self._served.token_names.name(token), "logprob": logprob, "bytes": list(content)}


def _message(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text, "refusal": None}
