"""Which cards each process of a run takes."""

import random

import pytest

from launcher.devices.device import Device
from launcher.errors import DeviceError
from launcher.runtime.card_assignment import assign_cards


def seen(letters):
    """Cards by their UUIDs, numbered as one process sees them. Capitals are small cards."""
    return [
        Device("cuda", *(("T1000", 4, 4) if letter.isupper() else ("A100", 40, 40)), index, uuid=letter)
        for index, letter in enumerate(letters)
    ]


def assigned(visible):
    return " ".join("".join(card.uuid for card in hand) for hand in assign_cards([*map(seen, visible.split())]))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("abcd abcd", "ab cd"),  # mpirun, or srun --gpus-per-node
        ("ab cd", "ab cd"),  # srun --gpus-per-task, or two hosts
        ("abcd abcd efgh efgh", "ab cd ef gh"),
        ("ab ab cd cd", "a b c d"),
        ("abc abc", "a b"),
        ("abcd ef", "ab ef"),
        ("ab a", "b a"),
        ("XYa bZW", "a b"),
        ("XYa ZW", "XY ZW"),
    ],
)
def test_cards_are_dealt(visible, expected):
    assert assigned(visible) == expected


@pytest.mark.parametrize("visible", ["a a", "ab ab ab", "a X"])
def test_too_few_cards_or_unlike_ones(visible):
    with pytest.raises(DeviceError, match="each need a card of their own"):
        assigned(visible)


def test_hands_are_always_even_alike_visible_and_apart():
    chance = random.Random(0)
    for _ in range(300):
        visible = [seen(chance.sample("abcdefXYZW", chance.randint(7, 10))) for _ in range(chance.randint(2, 3))]
        hands = assign_cards(visible)
        cards = [card for hand in hands for card in hand]
        assert len({len(hand) for hand in hands}) == len({card.kind for card in cards}) == 1
        assert len({card.uuid for card in cards}) == len(cards)
        assert all(set(hand) <= set(own) for hand, own in zip(hands, visible, strict=True))
