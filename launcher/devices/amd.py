"""AMD cards, from the kernel's compute driver."""

import os
import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.sysroot import read, system_path

# AMD's manual says that HIP obeys this, but its source reads it only for OpenCL. So we keep to the cards that it lists,
# under the numbers that HIP gives them.
_OPENCL_SETTING = "GPU_DEVICE_ORDINAL"


@dataclass(frozen=True)
class Amd:
    cards: tuple[Device, ...]
    devices: tuple[Device, ...]  # the visible ones
    hidden_by: str | None = None  # the variable that leaves none


def find_amd() -> Amd:
    nodes = [node for node in system_path("/sys/class/kfd/kfd/topology/nodes").glob("*") if node.name.isdecimal()]
    nodes.sort(key=lambda node: int(node.name))
    cards = _numbered(card for card in map(_read_node, nodes) if card is not None)
    visible = cards
    for name in _settings_in_force():
        visible = _listed(visible, os.environ[name])
        if name != _OPENCL_SETTING:
            visible = _numbered(visible)
        if not visible:
            return Amd(cards, (), hidden_by=name)
    return Amd(cards, visible)


def _settings_in_force() -> list[str]:
    """The variables that choose cards. Each chooses among those that the one before left."""
    for_the_runtime = ["ROCR_VISIBLE_DEVICES"] if "ROCR_VISIBLE_DEVICES" in os.environ else []
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):  # HIP reads the second only without the first
        if name in os.environ:
            return [*for_the_runtime, name]
    if not for_the_runtime and _OPENCL_SETTING in os.environ:
        return [_OPENCL_SETTING]
    return for_the_runtime


def _numbered(cards: Iterable[Device]) -> tuple[Device, ...]:
    return tuple(replace(card, index=index) for index, card in enumerate(cards))


def _listed(cards: Sequence[Device], setting: str) -> tuple[Device, ...]:
    """The cards that a setting names, by index or UUID, up to its first invalid entry."""
    known = {str(index): card for index, card in enumerate(cards)}
    known |= {card.uuid: card for card in cards}
    listed = []
    for entry in dict.fromkeys(setting.replace(" ", "").split(",")):
        if entry not in known:
            break
        listed.append(known[entry])
    return tuple(listed)


def _read_node(node: Path) -> Device | None:
    """The card at a node of the topology, or None for a CPU, which has no SIMD units."""
    properties = _properties(node)
    if not properties.get("simd_count"):
        return None
    total = sum(_properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*"))
    used = read(system_path(f"/sys/class/drm/renderD{properties.get('drm_render_minor')}/device/mem_info_vram_used"))
    version = properties.get("gfx_target_version", 0)
    kind = f"AMD gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else "AMD GPU"
    unique_id = properties.get("unique_id")  # not every card has one
    uuid = f"GPU-{unique_id:016x}" if unique_id else f"{socket.gethostname()}/{node.name}"
    return Device("rocm", kind, total, total - int(used or 0), uuid=uuid)


def _properties(folder: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", read(folder / "properties"), re.MULTILINE)
    return {key: int(value) for key, value in pairs}
