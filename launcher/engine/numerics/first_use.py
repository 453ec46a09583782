"""Checks an accelerator before its first run, and remembers a pass."""

import logging
import os
from pathlib import Path
from typing import Any

import launcher
from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.doctor.gate import ON_THE_CPU
from launcher.engine.numerics.comparison import compare_families
from launcher.errors import DeviceError
from launcher.mesh.planner import Plan
from launcher.runtime.compile_cache import compiler_identity
from launcher.runtime.process_group import ProcessGroup
from launcher.util.cache import cache_folder, fingerprint, read_cached, source_digest, write_cached

log = logging.getLogger(__name__)

_PASSED = b"passed"
_FAILED = b"failed"


def require_right_numbers(plan: Plan, devices: list[Any], group: ProcessGroup) -> None:
    """Raises DeviceError if the plan's devices compute wrong numbers. Every process of the group must call this."""
    precision = plan.demand.footprint.precision
    has_passed = read_cached(cache_folder("numerics"), _key(plan, devices, precision)) == _PASSED
    is_waived = os.environ.get("LAUNCH_SKIP_NUMERICS") == "1"
    if all(group.gather(has_passed or is_waived)):  # the models need every process, so one's doubt decides for all
        return
    log.info("checking these devices' numbers against float64, once")
    comparisons = compare_families(plan, devices, precision, group)
    own_faults = [str(each) for each in comparisons if not each.passes]
    faults = [fault for each in group.gather(own_faults) for fault in each]
    remember(plan, devices, precision, passed=not faults)
    if faults:
        raise DeviceError(
            f"the numbers are wrong on {summarize(plan.devices)}: {faults[0]}. Your model would be wrong too. "
            "Try another driver or version of JAX, and report this with `launch doctor --json`. ",
            *ON_THE_CPU,
        )


def remember(plan: Plan, devices: list[Any], precision: str, *, passed: bool) -> None:
    """Records a check's outcome. A failure replaces an earlier pass, so that the next run checks again."""
    write_cached(cache_folder("numerics"), _key(plan, devices, precision), _PASSED if passed else _FAILED)


def _key(plan: Plan, devices: list[Any], precision: str) -> str:
    """A hash of all that a pass vouches for."""
    kinds = sorted({device.device_kind for device in devices})
    driver = Host().nvidia.driver if plan.devices[0].backend == "cuda" else None  # JAX names only the CUDA runtime
    source = source_digest(Path(launcher.__file__).parent)
    is_split = plan.mesh.model > 1
    return fingerprint(kinds, driver, compiler_identity(devices[0]), source, precision, is_split)
