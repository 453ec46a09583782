"""Gives each process of a run its own cards, whether a launcher shows it all of a host's or only some."""

from collections.abc import Sequence

from launcher.devices.device import Device, by_kind, summarize
from launcher.errors import DeviceError, Option

Hands = list[list[Device]]  # some cards for each process


def assign_cards(visible: Hands) -> Hands:
    """Each process's cards, out of those that it sees.

    No card goes to two processes. All get cards of one kind, since they run one program, and as many as each other,
    which JAX's gathering between processes needs. Of such assignments, this is the one with the most free memory.
    """
    assignments = []
    for kind, cards in by_kind(visible[0]).items():
        of_kind = [by_kind(own).get(kind, []) for own in visible]
        for count in range(len(cards), 0, -1):
            if hands := _deal(of_kind, count):
                assignments.append(hands)
                break
    if not assignments:
        raise _refusal(visible)
    return max(assignments, key=_free_bytes)


def _deal(visible: Hands, count: int) -> Hands | None:
    """`count` cards for each process, or None if they run out. Those that see the fewest choose first."""
    hands: Hands = [[] for _ in visible]
    taken: set[str] = set()
    for process in sorted(range(len(visible)), key=lambda process: len(visible[process])):
        left = [card for card in visible[process] if card.uuid not in taken]
        if len(left) < count:
            return None
        hands[process] = left[:count]
        taken.update(card.uuid for card in hands[process])
    return hands


def _free_bytes(hands: Hands) -> int:
    return sum(card.free_bytes for hand in hands for card in hand)


def _refusal(visible: Sequence[Sequence[Device]]) -> DeviceError:
    cards = {card.uuid: card for own in visible for card in own}
    return DeviceError(
        f"the {len(visible)} processes each need a card of their own, all of one kind, but between them they see "
        f"{summarize(cards.values()) or 'none'}. Start one process on each host, on hosts with like cards, or add ",
        Option("processes", 1),
        " to run each alone.",
    )
