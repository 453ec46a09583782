"""Other processes that hold an NVIDIA card or its memory."""

from launcher.devices.host import Host
from launcher.doctor.cards import describe_users, is_available, unavailable
from launcher.doctor.result import Result


def check(host: Host) -> Result | None:
    cards = [host.nvidia.visible[device.index] for device in host.nvidia.devices]
    if not cards:
        return None
    if not any(map(is_available, cards)):
        return unavailable(cards)
    if shared := [card for card in cards if card.users or card.prohibited]:
        return Result("warn", describe_users(shared), "nvidia-smi  # launch takes only what is free")
    return Result("ok", "no other process is using the cards")
