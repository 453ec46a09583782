"""What a check is, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.devices.device import Backend
from launcher.devices.host import Host
from launcher.errors import LaunchError, as_flag

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Result:
    status: Status
    summary: str  # one line, and then any details on lines of their own
    fix: str | None = None  # to paste into a shell; advice is a comment
    busy: bool = False  # waiting may cure it
    facts: dict[str, Any] = field(default_factory=dict)  # for --json

    @property
    def headline(self) -> str:
        return self.summary.partition("\n")[0]


@dataclass(frozen=True)
class Check:
    """A line of the table of checks.

    The function takes a Host, or for a check of a model a Preflight and a Host. It gives None if it does not apply.
    """

    name: str
    function: Callable[..., Result | None]
    stops: tuple[Backend, ...] = ()  # the backends whose runs it can stop
    about: Literal["hardware", "software", "model"] = "software"  # a plan heeds only the checks of hardware
    unasked_if: Callable[[Host], bool] | None = None  # for a slow check: where it runs without being named

    def runs_unasked(self, host: Host) -> bool:
        try:
            return self.unasked_if is None or self.unasked_if(host)
        except Exception:  # the check that reads the same thing reports it
            return False

    def run(self, *subject: object) -> Result | None:
        """The function's result. A crash is a result too, so that the other checks still run."""
        try:
            return self.function(*subject)
        except LaunchError as error:
            return Result("fail", error.message(as_flag), "# do as the message says, then run the check again")
        except Exception as error:
            summary = f"the check crashed: {type(error).__name__}: {error}"
            return Result("fail", summary, "# report this, with `launch doctor --json`")
