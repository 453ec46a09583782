"""Decides which devices a run gets. It never falls to the CPU in silence."""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Backend, Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gpu import is_available, unavailable
from launcher.doctor.result import Result, run_check
from launcher.doctor.software import check_apple
from launcher.doctor.table import MACHINE_CHECKS
from launcher.errors import BusyError, DeviceError, Option, Part

ON_THE_CPU: tuple[Part, ...] = ("To go on without it, add ", Option("devices", "cpu"), ".")
_HARDWARE = ("tpu", "gpu", "gpu-users", "amd")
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
    """Unless `to_run`, only the hardware is checked: a plan needs neither JAX nor an idle TPU."""
    passed_over: list[str] = []
    wanted = _BACKENDS[request.platform]
    for backend in [backend for backend in wanted if backend in host.accelerators]:
        warnings = _passed_checks(host, backend, to_run)
        if devices := host.devices_of(backend):
            return Admission(_chosen_cards(host, devices, request), tuple(map(_headline, warnings)))
        passed_over += map(_headline, warnings[:1])
    if request.platform in ("gpu", "tpu"):
        cause = passed_over[0] if passed_over else f"this machine has no {request.platform.upper()}"
        raise DeviceError(Option("devices", request.platform), f" cannot be had: {cause}. ", *ON_THE_CPU)
    if request.platform is None and (apple := check_apple(host)):
        passed_over.append(_headline(apple))
    notices = [f"running on the CPU: {'; '.join(passed_over)}"] if passed_over else []
    return Admission(cpu_devices(request.cpu_count), (*notices, *map(_headline, _passed_checks(host, "cpu", to_run))))


def _passed_checks(host: Host, backend: Backend, to_run: bool) -> list[Result]:
    """Raises if any fails. Otherwise gives the warnings, those about the backend's own hardware first."""
    relevant = [
        entry for name, entry in MACHINE_CHECKS.items() if backend in entry[1] and (to_run or name in _HARDWARE)
    ]
    results = list(
        filter(None, (run_check(check, host) for check, _ in sorted(relevant, key=lambda entry: len(entry[1]))))
    )
    if failures := [result for result in results if result.status == "fail"]:
        raise _refusal(failures, backend)
    return [result for result in results if result.status == "warn"]


def _chosen_cards(host: Host, devices: tuple[Device, ...], request: DeviceRequest) -> tuple[Device, ...]:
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


def _refusal(failures: Iterable[Result], backend: Backend) -> DeviceError:
    """Waiting is offered only where it could cure every failure."""
    failures = list(failures)
    lines = [f"{failure.summary}\n  fix: {failure.fix}" for failure in failures]
    kind = BusyError if all(failure.busy for failure in failures) else DeviceError
    way_on = () if backend == "cpu" else ("\n", *ON_THE_CPU)
    return kind("\n".join(lines), *way_on)


def _headline(result: Result) -> str:
    return result.summary.partition("\n")[0]
