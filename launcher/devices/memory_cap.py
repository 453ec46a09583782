"""The caps that `ulimit -v` and `ulimit -d` put on this process, and what running into one looks like."""

import contextlib
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.errors import DeviceError, LaunchError, Option, is_out_of_memory

_JAX_ADDRESS_SPACE = 700_000_000  # the least that its libraries and threads map and leave untouched, as measured
# Under a cap, libraries fail in many words: a shared object does not load, or a thread does not start.
_SYMPTOMS = ("failed to map", "load shared object", "start new thread", "RESOURCE_EXHAUSTED", "bad_alloc")


@dataclass(frozen=True)
class MemoryCap:
    flag: str  # of ulimit
    size: int

    def __str__(self) -> str:
        return f"`ulimit {self.flag}` caps this process at {self.size / 1e9:.1f} GB: raise it"

    def free_bytes(self) -> int:
        import psutil

        held = psutil.Process().memory_info()
        if self.flag == "-d":
            return self.size - int(getattr(held, "data", 0))  # only Linux counts it
        still_to_map = 0 if "jax" in sys.modules else _JAX_ADDRESS_SPACE
        return self.size - held.vms - still_to_map


def memory_caps() -> list[MemoryCap]:
    limits = {"-v": resource.getrlimit(resource.RLIMIT_AS)[0], "-d": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return [MemoryCap(flag, size) for flag, size in limits.items() if size != resource.RLIM_INFINITY]


@contextlib.contextmanager
def shortage_explained() -> Iterator[None]:
    """Turns running out of memory into a DeviceError that says what to do."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        caps = memory_caps()
        hit_a_cap = bool(caps) and any(symptom in str(error) for symptom in _SYMPTOMS)
        if not (is_out_of_memory(error) or hit_a_cap):
            raise
        cure = f"{caps[0]}" if caps else "Free some"
        message = f"this process ran out of memory. {cure}, or use a smaller model or "
        raise DeviceError(message, Option("precision"), ".") from error
