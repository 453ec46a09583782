"""Whether a model fits in the memory that other processes leave free."""

from dataclasses import replace

from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.doctor.cards import describe_users
from launcher.errors import BusyError, DeviceError, Option
from launcher.mesh.fit import fitting_plan
from launcher.mesh.planner import Demand, Plan


def fit_on(host: Host, devices: tuple[Device, ...], demand: Demand) -> Plan:
    """The best plan that fits. Raises BusyError if only other processes' memory is in the way."""
    try:
        return fitting_plan(demand, devices).plan
    except DeviceError as error:
        cards = [host.nvidia.visible[device.index] for device in devices if device.backend == "cuda"]
        if not any(card.users for card in cards):
            raise
        emptied = [replace(device, free_bytes=device.memory_bytes) for device in devices]
        fitting_plan(demand, emptied)  # raises if waiting could not help
        advice = ("\n", Option("wait"), " SECONDS waits for the memory.")
        raise BusyError(f"{describe_users(cards)}\n", *error.parts, *advice) from None
