"""Plans a run on devices that have just passed their checks, waiting for them if that was asked for."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gate import admit
from launcher.doctor.memory import fit_on
from launcher.errors import BusyError, DeviceError
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.preflight.stages import Preflight

log = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_BETWEEN_LOOKS = 0.5


def check_devices(preflight: Preflight) -> None:
    """Refuses broken devices before anything slow happens. Busy ones pass if we may wait for them."""
    preflight.mesh  # noqa: B018 - a mistyped one is refused here too
    try:
        admit(Host(), DeviceRequest.parse(preflight.run.devices))
    except BusyError:
        if not preflight.run.wait:
            raise


def plan_run(preflight: Preflight, work: Work | None = None) -> Plan:
    """The plan for a run. Unknown work is planned as one batch of the full context, or failing that as it fits."""

    def plan_on(host: Host, devices: tuple[Device, ...]) -> Plan:
        planned = work or preflight.full_batch
        shortest = replace(planned, longest=1)
        if not preflight.source.checkpoint.is_downloaded():  # spares the download of a model that cannot fit
            fit_on(host, devices, preflight.demand(shortest, fetch=False))
        demand = preflight.demand(planned, fetch=True)
        try:
            return fit_on(host, devices, demand)
        except DeviceError:
            if work:
                raise
        return fit_on(host, devices, replace(demand, work=shortest))

    return on_free_devices(preflight, plan_on)


def on_free_devices(preflight: Preflight, use: Callable[[Host, tuple[Device, ...]], T]) -> T:
    """The result of `use` on the admitted devices. It waits while the checks, or `use`, find them busy."""
    # A mistake in the files should not surface only after the wait.
    preflight.vocabulary, preflight.sampling_defaults  # noqa: B018
    run = preflight.run
    deadline = time.monotonic() + run.wait
    announced = False
    while True:
        host = Host()
        try:
            admission = admit(host, DeviceRequest.parse(run.devices))
            result = use(host, admission.devices)
        except BusyError as error:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
            if not announced:
                log.warning("waiting up to %g s: %s", run.wait, str(error).partition("\n")[0])
                announced = True
            time.sleep(min(left, _SECONDS_BETWEEN_LOOKS))
            continue
        for notice in admission.notices:
            log.warning("%s", notice)
        return result
