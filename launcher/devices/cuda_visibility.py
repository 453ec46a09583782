"""Which cards CUDA shows a process. NVML lists them all, whatever CUDA_VISIBLE_DEVICES says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

Users = tuple[tuple[int, int | None], ...]  # each other process's pid, and its bytes if known


@dataclass(frozen=True)
class Card:
    """A whole card, or one MIG instance."""

    name: str
    uuid: str
    memory_bytes: int
    free_bytes: int
    capability: tuple[int, int]
    speed: int = 0  # cores times clock, to compare cards
    users: Users = ()
    exclusive: bool = False  # to one process
    prohibited: bool = False
    instances: tuple["Card", ...] | None = None  # None unless MIG is on
    mig_path: str = ""  # an instance's older name, MIG-GPU-<uuid>/<gpu instance>/<compute instance>


def visible_cards(cards: Sequence[Card], setting: str | None, order: str | None) -> tuple[Card, ...]:
    """The cards that CUDA shows under CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER. `cards` are in bus order."""
    numbered = list(cards)
    if numbered and order != "PCI_BUS_ID":  # CUDA then puts the fastest first
        fastest = max(numbered, key=lambda card: card.speed)
        numbered.remove(fastest)
        numbered.insert(0, fastest)
    listed = numbered if setting is None else _listed(numbered, setting)
    # A process gets one MIG instance and nothing else, however many are listed.
    for card in listed:
        if card.mig_path:
            return (card,)
        if card.instances:
            return (card.instances[0],)
    return tuple(card for card in listed if card.instances is None)


def _listed(cards: list[Card], setting: str) -> list[Card]:
    """The cards that a setting lists. The list ends at its first invalid entry, and a repeat hides everything."""
    listed: list[Card] = []
    for entry in setting.split(","):
        matches = _matching(cards, entry.strip())
        if len(matches) != 1:
            break
        if matches[0] in listed:
            return []
        listed += matches
    return listed


def _matching(cards: list[Card], entry: str) -> list[Card]:
    """The cards or MIG instances that an index, or the start of a UUID, could mean."""
    if entry.startswith("MIG-"):
        instances = [instance for card in cards for instance in card.instances or ()]
        return [each for each in instances if each.uuid.startswith(entry) or each.mig_path == entry]
    if entry.startswith("GPU-"):
        return [card for card in cards if card.uuid.startswith(entry)]
    number = re.match(r"\+?[0-9]{1,9}", entry)  # CUDA reads 1gpu2 as 1
    if number and int(number[0]) < len(cards):
        return [cards[int(number[0])]]
    return []
