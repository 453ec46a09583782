"""One message for a file that does not hold what its own headers promise."""

import contextlib
import errno
import struct
import zipfile
from collections.abc import Iterator

from launcher.errors import InputError, LaunchError, is_out_of_memory

MOST_ENTRIES = 200_000  # in one file. A 4,096-layer model with its optimiser's state has fewer tensors.

# What following a wrong offset, count or code can raise.
_SYMPTOMS = (
    *(OSError, EOFError, OverflowError, ValueError, LookupError, TypeError, AttributeError, RuntimeError),
    *(SyntaxError, struct.error, zipfile.error),
)


@contextlib.contextmanager
def damage_explained(file: object) -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{error.filename or file} is missing. Copy or download the checkpoint again.") from None
    except PermissionError as error:
        raise InputError(f"cannot read {error.filename or file}: {error.strerror}.") from None
    except _SYMPTOMS as error:
        if is_out_of_memory(error) or getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
            raise  # the process is at a limit, and the file is not at fault
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise InputError(f"{file} is cut short or damaged ({cause}). Copy or download it again.") from error


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def require_few(count: int) -> None:
    require(count <= MOST_ENTRIES, f"it has over {MOST_ENTRIES:,} entries")


def require_counts(*numbers: object) -> None:
    require(all(type(number) is int and 0 <= number < 2**48 for number in numbers), "a size is not a count")
