"""The spellings of the `devices` option."""

import pytest

from launcher.devices.request import DeviceRequest
from launcher.errors import InputError


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("0", "gpu:0"),
        (2, "gpu:2"),
        ("1,0", "gpu:1,0"),
        ("0 1", "gpu:0,1"),
        ("device:GPU:0", "gpu:0"),
        ("/gpu:1", "gpu:1"),
        ("device:GPU:0 device:GPU:2", "gpu:0,2"),
        ("/device:GPU:0,/device:GPU:0,device:CPU:0", "gpu:0"),
        ("device:CPU:0", "cpu"),
        ("GPU: 0, 1", "gpu:0,1"),
    ],
)
def test_other_spellings(text, ours):
    assert DeviceRequest.parse(text) == DeviceRequest.parse(ours)


@pytest.mark.parametrize("text", ["", "cpu:0", "0,0", "-1", "device:GPU", "device:TPU:0", "0,cpu"])
def test_what_names_no_devices(text):
    with pytest.raises(InputError, match="names no devices"):
        DeviceRequest.parse(text)
