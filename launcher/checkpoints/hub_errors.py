"""What the failures of the hub's client mean."""

from collections.abc import Iterator

from launcher.checkpoints.remote_errors import cause_of
from launcher.errors import InputError, LaunchError, Option, Part, brief


class NotOnHub(InputError):
    """The hub has no such model, or hides it from this user."""


def explained(error: Exception, repository: str, revision: str | None) -> LaunchError:
    """The error to show for one of the client's."""
    from huggingface_hub import constants, errors

    def is_a(kind: type[Exception]) -> bool:
        return any(isinstance(each, kind) for each in _causes(error))

    status = status_of(error)
    local_copy: tuple[Part, ...] = ("give a local copy with ", Option("checkpoint"), ".")
    if is_a(errors.GatedRepoError):
        return InputError(
            f"{repository} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, and run `hf auth login` "
            "with that account."
        )
    if is_a(errors.RevisionNotFoundError):
        return InputError(
            f"{repository} has no branch, tag or commit {brief(revision or 'main')}. Its page on the hub lists them. "
            "Give one as ",
            Option("revision"),
            ".",
        )
    if is_a(errors.DisabledRepoError):
        return InputError(f"the hub has disabled {repository}. Use another model, or ", *local_copy)
    if is_a(errors.RemoteEntryNotFoundError):
        return InputError(f"{repository} lacks a file that it needs: {_address_of(error)}. Use another revision.")
    if is_a(errors.RepositoryNotFoundError) or is_a(errors.HFValidationError) or status == 404:
        return NotOnHub(
            f"{repository} is neither a path here nor a model that the hub will give us. Check the spelling, and for "
            "a private model run `hf auth login`."
        )
    if status == 401:
        return InputError(f"the hub rejects your token for {repository}. Correct HF_TOKEN, or run `hf auth login`.")
    if status == 403:
        return InputError(
            f"the hub, or a proxy before it, forbids reading {repository}{_reason(error)}. Use a token that may read "
            "it, or ",
            *local_copy,
        )
    if status == 429:
        return LaunchError(
            f"the hub limits how often it is asked, and refuses {repository} for now. Try again in a few minutes. "
            "With `hf auth login`, the limit is your own and not that of your network's address."
        )
    if is_a(errors.OfflineModeIsEnabled):
        return LaunchError(
            f"{repository} is not a path here, what is needed of it is not in the hub's cache, and HF_HUB_OFFLINE is "
            "set. Unset it, or ",
            *local_copy,
        )
    *_, first = _causes(error)
    if status is None and _is_of_the_network(error):
        return LaunchError(
            f"cannot fetch {repository}: the hub at {constants.ENDPOINT} cannot be reached ({cause_of(first, '')}). "
            "Check the network and the proxy variables, or ",
            *local_copy,
        )
    cause = f"it answers {status}. Try again later" if status else f"{cause_of(error, '')}. Check free disk space"
    return LaunchError(f"cannot fetch {repository} from the hub: {cause}, or ", *local_copy)


def briefly(error: Exception) -> str:
    """Why the hub gave no answer, as a clause."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    status = status_of(error)
    if status is None:
        return "cannot reach the hub"
    meanings = {401: "wants a login", 403: "forbids it", 404: "no longer has it", 429: "limits how often it is asked"}
    return f"the hub {meanings.get(status, 'fails')} ({status})"


def status_of(error: Exception) -> int | None:
    """The HTTP status behind an error, or None. The client reports many as a file that is not in its cache."""
    statuses = (getattr(getattr(each, "response", None), "status_code", None) for each in _causes(error))
    return next(filter(None, statuses), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_of_the_network(error: Exception) -> bool:
    """The client's HTTP library differs between its versions, but not the name of this class."""
    return any(kind.__name__ == "TransportError" for each in _causes(error) for kind in type(each).__mro__)


def _reason(error: Exception) -> str:
    messages = (getattr(each, "server_message", None) for each in _causes(error))
    message = next(filter(None, messages), None)
    return f": {brief(message, 300)}" if message else ""


def _address_of(error: Exception) -> str:
    return str(getattr(getattr(error, "response", None), "url", "")).partition("/resolve/")[2].partition("/")[2]
