"""Hardware that is named, and need not be here."""

import pytest

from launcher.devices.catalogue import named_hardware
from launcher.errors import InputError


@pytest.mark.parametrize(
    ("name", "count", "gib", "hosts"),
    [
        ("tpu-v3-8", 8, 16, 1),
        ("tpu-v4-32", 16, 32, 4),
        ("tpu-v5e-16", 16, 16, 4),
        ("H100:4", 4, 79, 1),
        ("gpu-6GiB:1", 1, 6, 1),
        ("cpu-16GiB", 1, 16, 1),
    ],
)
def test_hardware_that_is_not_here(name, count, gib, hosts):
    devices = named_hardware(name)
    assert (len(devices), devices[0].memory_bytes >> 30, devices[-1].host + 1) == (count, gib, hosts)


@pytest.mark.parametrize(("name", "words"), [("tpu-v3-6", "a slice has 1, 2, 4"), ("cpu-0GB", "no memory")])
def test_hardware_that_cannot_be(name, words):
    with pytest.raises(InputError, match=words):
        named_hardware(name)
