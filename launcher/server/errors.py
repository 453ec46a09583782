"""Errors for clients, in OpenAI's form and with the API's names for options."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.errors import InputError, LaunchError, Option, as_flag
from launcher.tokenizer.input_processor import PromptTooLong

log = logging.getLogger(__name__)

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class APIError(Exception):
    """An error response. `param` is the request's parameter at fault, and `code` is OpenAI's name for the cause."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@contextlib.contextmanager
def input_errors_named(parameters: Mapping[str, str], subject: str | None = "prompt") -> Iterator[None]:
    """Turns an InputError into a 400. `parameters` gives each option's name in the request, by its Python name.

    `subject` is the parameter at fault in an error that names none.
    """

    def as_parameter(option: Option) -> str:
        if option.name not in parameters:  # it is for whoever starts the server
            return as_flag(option)
        name = parameters[option.name]
        if option.value is ... or option.value is True:
            return name
        return f"{name} {option.value}"

    try:
        yield
    except InputError as error:
        param = parameters.get(error.option or "", subject)
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise APIError(400, error.message(as_parameter), param, code) from None


def as_api_error(error: Exception) -> APIError:
    """The response to any error. One that is not the client's is a 500, and is logged: call this while handling it."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, LaunchError):
        log.error("%s", error)
        return APIError(500, error.message(as_flag))
    # Its message might quote a prompt.
    log.error("a request failed with %s", type(error).__name__, exc_info=log.isEnabledFor(logging.DEBUG))
    return APIError(500, f"the server failed with {type(error).__name__}. Its --verbose log would say where.")
