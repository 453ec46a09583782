"""AMD cards, from the kernel's compute driver."""

import os
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.sysroot import read, system_path

VISIBILITY_SETTINGS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Amd:
    cards: tuple[Device, ...]
    devices: tuple[Device, ...]  # the visible ones


def find_amd() -> Amd:
    nodes = [node for node in system_path("/sys/class/kfd/kfd/topology/nodes").glob("*") if node.name.isdecimal()]
    cards = [card for node in sorted(nodes, key=lambda node: int(node.name)) if (card := _read_node(node))]
    visible = cards
    for name in VISIBILITY_SETTINGS:  # each filters what the one before left
        if name in os.environ:
            known = {str(index): card for index, card in enumerate(visible)} | {card[0]: card for card in visible}
            entries = dict.fromkeys(os.environ[name].replace(" ", "").split(","))
            visible = [known[entry] for entry in takewhile(known.__contains__, entries)]
    return Amd(
        tuple(device for _, device in cards),
        tuple(replace(device, index=index) for index, (_, device) in enumerate(visible)),
    )


def _read_node(node: Path) -> tuple[str, Device] | None:
    """The card's UUID and the card. A node with no SIMD units is a CPU."""
    properties = _properties(node)
    if not properties.get("simd_count"):
        return None
    total = sum(_properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*"))
    used = read(system_path(f"/sys/class/drm/renderD{properties.get('drm_render_minor')}/device/mem_info_vram_used"))
    version = properties.get("gfx_target_version", 0)
    kind = f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else "AMD GPU"
    return f"GPU-{properties.get('unique_id', 0):016x}", Device("rocm", kind, total, total - int(used or 0))


def _properties(folder: Path) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"^(\w+) (\d+)$", read(folder / "properties"), re.MULTILINE)}
