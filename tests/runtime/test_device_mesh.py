"""The order of a mesh's devices, on stand-ins with a TPU's coordinates."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from launcher.mesh.axes import MeshShape
from launcher.runtime.device_mesh import device_grid

pytestmark = pytest.mark.bounds


@dataclass(frozen=True)
class Core:
    id: int
    coords: tuple
    core_on_chip: int
    device_kind: str
    platform: str = "tpu"


def tpu_slice(kind, sides, cores=1):
    """The devices as JAX numbers them, with x changing fastest."""
    places = product(*map(range, reversed(sides)), range(cores))
    return [Core(number, (x, y, z), core, kind) for number, (z, y, x, core) in enumerate(places)]


def hops(first, second):
    return np.abs(np.subtract(first.coords, second.coords)).sum()


@pytest.mark.parametrize(("kind", "sides", "cores"), [("TPU v3", (2, 2, 1), 2), ("TPU v5 lite", (4, 2, 1), 1)])
def test_one_hosts_model_axis_is_a_ring(kind, sides, cores):
    (ring,) = device_grid(tpu_slice(kind, sides, cores)[::-1], MeshShape(1, 8))
    assert len(set(ring)) == 8
    assert max(hops(ring[place - 1], ring[place]) for place in range(8)) == 1


@pytest.mark.parametrize("width", [2, 4, 8, 16])
def test_each_replica_is_a_box_of_the_slice(width):
    devices = tpu_slice("TPU v4", (2, 4, 4))
    grid = device_grid(devices, MeshShape(32 // width, width))
    assert set(grid.flat) == set(devices)
    for replica in grid:
        sides = np.ptp([device.coords for device in replica], axis=0) + 1
        assert sides.prod() == width


def test_devices_that_are_no_box_keep_their_order():
    devices = tpu_slice("TPU v4", (2, 2, 1))[:3]
    assert device_grid(devices, MeshShape(1, 3)).tolist() == [devices]


def test_cards_keep_the_plans_order():
    cards = [Core(number, (), 0, "H100", "gpu") for number in (2, 0, 3, 1)]
    assert device_grid(cards, MeshShape(2, 2)).tolist() == [cards[:2], cards[2:]]
