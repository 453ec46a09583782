"""Mesh and device strings at random."""

import random

from launcher import InputError
from launcher.devices.catalogue import named_hardware
from launcher.devices.request import DeviceRequest
from launcher.mesh.axes import MeshShape


def test_random_mesh_and_device_strings_are_refused_or_mean_what_they_say():
    words = ["data", "model", "cpu", "gpu", "tpu", "h100", "v3", "GiB", *":::,,-- .02348", "٣", "²", "9" * 5000, "\0"]
    chance, accepted = random.Random(0), set()
    for _ in range(60_000):
        text = "".join(chance.choices(words, k=chance.randint(0, 5)))
        for parse in (MeshShape.parse, DeviceRequest.parse, named_hardware):
            try:
                result = parse(text)
            except InputError as error:
                assert len(str(error)) < 400
                continue
            accepted.add(type(result))
            if isinstance(result, MeshShape):
                assert result.size > 0 and MeshShape.parse(str(result)) == result
            elif isinstance(result, DeviceRequest):
                assert result.platform == next((word for word in ("gpu", "cpu", "tpu") if word in text), "gpu")
                assert result.cpu_count > 0
            elif result is not None:
                assert [device.index for device in result] == list(range(len(result))) != []
    assert {MeshShape, DeviceRequest, tuple} <= accepted
