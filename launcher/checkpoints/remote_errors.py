"""What the failures of buckets' and web servers' clients mean. Each client has errors of its own."""

from launcher.checkpoints.addresses import without_secrets

_DENIED = (400, 401, 403, 407)  # buckets answer 400 to an expired token, and where the reader must pay
_MOST_CAUSE_CHARACTERS = 600


class Refusal(Exception):
    """A web server's answer of 400 or more."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class NoRanges(Exception):
    """A web server answers a request for part of a file with all of it."""


def status_of(error: BaseException) -> object:
    """The HTTP status behind an error, or None."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs's 403
        return 403
    if isinstance(error, ValueError) and "requester pays" in str(error).lower():  # and one of its 400s
        return 400
    answer = getattr(error.__cause__, "response", None)  # botocore's, behind s3fs's
    if isinstance(answer, dict):
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None) or getattr(error, "code", None)


def is_denial(error: BaseException) -> bool:
    """Whether the request was not allowed, so that trying again is no use."""
    lacks_credentials = "Credentials" in type(error).__name__
    return isinstance(error, PermissionError) or lacks_credentials or status_of(error) in _DENIED


def cause_of(error: BaseException, query: str) -> str:
    """An error's own words on one line, without any secret."""
    words = " ".join(without_secrets(str(error), query).split())
    printable = "".join(filter(str.isprintable, words))
    return printable[:_MOST_CAUSE_CHARACTERS].rstrip(".") or type(error).__name__


def advice_on_denial(error: BaseException, scheme: str, *, is_signed: bool, is_anonymous: bool) -> str:
    if status_of(error) == 407:
        return "Give the proxy's name and password in HTTPS_PROXY or HTTP_PROXY."
    if is_signed:
        return "The address may have expired, or be signed for another file. Get a new one."
    if scheme.startswith("http"):
        return "Check the address, or download the checkpoint first."
    prefix = f"FSSPEC_{scheme.upper()}"
    if "requester pays" in str(error).lower():
        return f"To pay for the reads, log in and set {prefix}_REQUESTER_PAYS to your project."
    anonymous = f"{prefix}_TOKEN=anon" if scheme == "gs" else f"{prefix}_ANON=true"
    if is_anonymous:
        return "The request was anonymous. Log in as someone who may list and read the bucket."
    return f"Log in as someone who may list and read the bucket, or for a public one set {anonymous}."
