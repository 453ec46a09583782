"""The order of a mesh's devices, on stand-ins with a TPU's coordinates."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from launcher.devices.tpu import is_box
from launcher.mesh.axes import MeshShape
from launcher.runtime.device_mesh import device_grid
from launcher.runtime.jax_internals import along_links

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


@pytest.mark.parametrize(
    ("kind", "sides", "cores"),
    [
        ("TPU v3", (2, 2, 1), 2),
        ("TPU v4", (2, 2, 1), 1),
        ("TPU v5 lite", (2, 4, 1), 1),
        ("TPU v6 lite", (4, 2, 1), 1),
        ("TPU7x", (2, 2, 1), 2),
    ],
)
def test_jax_lays_out_every_mesh_that_the_planner_allows_on_a_host(kind, sides, cores):
    devices = tpu_slice(kind, sides, cores)
    for data, model in product(range(1, 9), repeat=2):
        if data * model <= len(devices) and is_box(data * model, len(devices)):
            used = devices[: data * model]
            assert set(along_links(used, (data, model)).flat) == set(used)


@pytest.mark.parametrize(("sides", "count"), [((2, 4, 1), 3), ((4, 2, 1), 6), ((2, 4, 1), 7)])
def test_jax_finds_no_box_in_3_6_or_7_chips(sides, count):
    devices = tpu_slice("TPU v6 lite", sides)[:count]
    with pytest.raises(AssertionError):
        along_links(devices, (1, count))
    assert device_grid(devices, MeshShape(1, count)).tolist() == [devices]


def test_cards_keep_the_plans_order():
    cards = [Core(number, (), 0, "H100", "gpu") for number in (2, 0, 3, 1)]
    assert device_grid(cards, MeshShape(2, 2)).tolist() == [cards[:2], cards[2:]]
