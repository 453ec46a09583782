"""Decides which devices a run gets. It never falls to the CPU in silence."""

from dataclasses import dataclass

from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Backend, Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.cards import is_available, unavailable
from launcher.doctor.checks import apple
from launcher.doctor.result import Result
from launcher.doctor.table import CHECKS
from launcher.errors import BusyError, DeviceError, Option, Part

ON_THE_CPU: tuple[Part, ...] = ("To go on without it, add ", Option("devices", "cpu"), ".")
_BACKENDS: dict[str | None, tuple[Backend, ...]] = {
    None: ("tpu", "cuda", "rocm"),
    "tpu": ("tpu",),
    "gpu": ("cuda", "rocm"),
    "cpu": (),
}


@dataclass(frozen=True)
class Admission:
    devices: tuple[Device, ...]
    notices: tuple[str, ...]  # one line each


def admit(host: Host, request: DeviceRequest, *, to_run: bool = True) -> Admission:
    """The best devices that the request allows, once they have passed their checks.

    Unless `to_run`, only the hardware is checked: a plan needs neither JAX nor an idle TPU.
    """
    passed_over: list[str] = []  # why each accelerator that is here cannot be used
    for backend in _BACKENDS[request.platform]:
        if backend not in host.accelerators:
            continue
        warnings = _run_checks(host, backend, to_run)
        if devices := host.devices_of(backend):
            return Admission(_chosen_devices(host, devices, request), tuple(warnings))
        passed_over += warnings[:1]
    if request.platform in ("gpu", "tpu"):
        cause = passed_over[0] if passed_over else f"this machine has no {request.platform.upper()}"
        raise DeviceError(Option("devices", request.platform), f" cannot be had: {cause}. ", *ON_THE_CPU)
    if request.platform is None and (on_a_mac := apple.check(host)):
        passed_over.append(on_a_mac.headline)
    devices = cpu_devices(request.cpu_count)
    notices = [f"running on the CPU: {'; '.join(passed_over)}"] if passed_over else []
    notices += _run_checks(host, "cpu", to_run)
    return Admission(devices, tuple(notices))


def _run_checks(host: Host, backend: Backend, to_run: bool) -> list[str]:
    """The warnings of the checks that can stop a backend, a line each. Raises if any check fails."""
    checks = [check for check in CHECKS if backend in check.stops]
    if not to_run:
        checks = [check for check in checks if check.about == "hardware"]
    checks.sort(key=lambda check: len(check.stops))  # those of this backend alone come first
    outcomes = [check.run(host) for check in checks]
    results = [result for result in outcomes if result is not None]
    if failures := [result for result in results if result.status == "fail"]:
        raise _refusal(failures, backend)
    return [result.headline for result in results if result.status == "warn"]


def _chosen_devices(host: Host, devices: tuple[Device, ...], request: DeviceRequest) -> tuple[Device, ...]:
    by_index = {device.index: device for device in devices}
    if absent := [index for index in request.gpu_indices or () if index not in by_index]:
        known = ", ".join(f"gpu:{device.index} ({device.kind})" for device in devices)
        raise DeviceError(f"there is no usable gpu:{absent[0]}. Choose from: {known}.")
    chosen = [by_index[index] for index in request.gpu_indices or by_index]
    if devices[0].backend != "cuda":
        return tuple(chosen)
    cards = host.nvidia.visible
    taken = [cards[device.index] for device in chosen if not is_available(cards[device.index])]
    if taken and request.gpu_indices:
        raise _refusal([unavailable(taken)], "cuda")
    return tuple(device for device in chosen if is_available(cards[device.index]))


def _refusal(failures: list[Result], backend: Backend) -> DeviceError:
    """The error for failed checks. It is a BusyError only where waiting could cure them all."""
    lines = [f"{failure.summary}\n  fix: {failure.fix}" for failure in failures]
    kind = BusyError if all(failure.busy for failure in failures) else DeviceError
    way_on = () if backend == "cpu" else ("\n", *ON_THE_CPU)
    return kind("\n".join(lines), *way_on)
