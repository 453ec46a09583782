"""An error for a client, in OpenAI's form."""

import logging
from typing import Any

from launcher.errors import LaunchError

log = logging.getLogger(__name__)

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def failure(error: Exception) -> APIError:
    """For an error that is the server's and not the client's. Call it while handling the error, which it logs."""
    if isinstance(error, LaunchError):
        log.error("%s", error)
        return APIError(500, str(error))
    # Its message might quote a prompt.
    log.error("a request failed with %s", type(error).__name__, exc_info=log.isEnabledFor(logging.DEBUG))
    return APIError(500, f"the server failed with {type(error).__name__}. Its --verbose log would say where.")
