"""What a check is, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from launcher.errors import LaunchError, as_flag

Status = Literal["ok", "warn", "fail"]
IF_YOURS = "  # if it is yours to end; or add --wait SECONDS"
ACCEPT_THE_CPU = "# --devices cpu hides this notice"


@dataclass(frozen=True)
class Result:
    status: Status
    summary: str  # one line, and then any details on lines of their own
    fix: str | None = None  # to paste into a shell; advice is a comment
    busy: bool = False  # waiting may cure it
    facts: dict[str, Any] = field(default_factory=dict)  # for --json


def run_check(check: Callable[..., Result | None], *subject: object) -> Result | None:
    """None if the check does not apply. A check that crashes is a result, so the others still run."""
    try:
        return check(*subject)
    except LaunchError as error:
        return Result("fail", error.message(as_flag), "# do as the message says, then run the check again")
    except Exception as error:
        return Result(
            "fail", f"the check crashed: {type(error).__name__}: {error}", "# report this, with `launch doctor --json`"
        )
