"""AMD cards, from the kernel's compute driver."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.sysroot import read, system_path

VISIBILITY_SETTINGS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Amd:
    cards: tuple[Device, ...]
    devices: tuple[Device, ...]  # the visible ones


@dataclass(frozen=True)
class _Card:
    uuid: str
    device: Device


def find_amd() -> Amd:
    nodes = [node for node in system_path("/sys/class/kfd/kfd/topology/nodes").glob("*") if node.name.isdecimal()]
    nodes.sort(key=lambda node: int(node.name))
    cards = [card for card in map(_read_node, nodes) if card is not None]
    visible = cards
    for name in VISIBILITY_SETTINGS:  # each filters what the one before left
        if name in os.environ:
            visible = _listed(visible, os.environ[name])
    return Amd(
        cards=tuple(card.device for card in cards),
        devices=tuple(replace(card.device, index=index) for index, card in enumerate(visible)),
    )


def _listed(cards: list[_Card], setting: str) -> list[_Card]:
    """The cards that a setting names, by index or UUID, up to its first invalid entry."""
    known = {str(index): card for index, card in enumerate(cards)}
    known |= {card.uuid: card for card in cards}
    listed = []
    for entry in dict.fromkeys(setting.replace(" ", "").split(",")):
        if entry not in known:
            break
        listed.append(known[entry])
    return listed


def _read_node(node: Path) -> _Card | None:
    """The card at a node of the topology, or None for a CPU, which has no SIMD units."""
    properties = _properties(node)
    if not properties.get("simd_count"):
        return None
    total = sum(_properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*"))
    used = read(system_path(f"/sys/class/drm/renderD{properties.get('drm_render_minor')}/device/mem_info_vram_used"))
    version = properties.get("gfx_target_version", 0)
    kind = f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else "AMD GPU"
    uuid = f"GPU-{properties.get('unique_id', 0):016x}"
    return _Card(uuid, Device("rocm", kind, total, total - int(used or 0)))


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", read(folder / "properties"), re.MULTILINE)
    return {key: int(value) for key, value in pairs}
