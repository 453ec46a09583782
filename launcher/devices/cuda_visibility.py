"""Which cards CUDA shows a process. NVML lists them all, whatever CUDA_VISIBLE_DEVICES says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A whole card, or one MIG instance."""

    name: str
    uuid: str
    memory_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    speed: int = 0  # cores times clock, to compare cards
    users: tuple[tuple[int, int | None], ...] = ()  # each other process's pid, and its bytes if known
    exclusive: bool = False  # to one process
    prohibited: bool = False
    instances: tuple["Card", ...] | None = None  # None unless MIG is on
    mig_path: str = ""  # an instance's older name, MIG-GPU-<uuid>/<gpu instance>/<compute instance>


def visible_cards(cards: Sequence[Card], setting: str | None, order: str | None) -> tuple[Card, ...]:
    """`cards` are in bus order."""
    numbered = list(cards)
    if numbered and order != "PCI_BUS_ID":  # CUDA then puts the fastest first
        numbered.insert(0, numbered.pop(max(range(len(cards)), key=lambda index: cards[index].speed)))
    listed = numbered if setting is None else _listed(numbered, setting)
    instances = [part for card in listed for part in ([card] if card.mig_path else card.instances or ())]
    # A process gets one MIG instance and nothing else, however many are listed.
    return tuple(instances[:1] or [card for card in listed if card.instances is None])


def _listed(cards: list[Card], setting: str) -> list[Card]:
    """The list ends at its first invalid entry, and a repeat hides everything."""
    listed: list[Card] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-"):
            parts = [part for card in cards for part in card.instances or ()]
            matches = [part for part in parts if part.uuid.startswith(entry) or part.mig_path == entry]
        elif entry.startswith("GPU-"):
            matches = [card for card in cards if card.uuid.startswith(entry)]
        else:
            number = re.match(r"\+?[0-9]{1,9}", entry)  # CUDA reads 1gpu2 as 1
            matches = cards[int(number[0]) :][:1] if number else []
        if len(matches) != 1:
            break
        if matches[0] in listed:
            return []
        listed += matches
    return listed
