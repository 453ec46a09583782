"""Whether a model fits, and the options that would make it."""

import re

import pytest

from launcher import DeviceError
from launcher.errors import as_flag
from tests.opening import planning
from tests.originals import NEO_2_7B, write_json


def test_each_option_that_is_said_to_fit_does(tmp_path):
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    assert planning(config, "gpu-6GiB:1", precision="int8").facts()["fits"] is True
    assert planning(config, "gpu-6GiB:2").facts()["fits"] is True
    with pytest.raises(DeviceError, match=r"\n  context=512\n") as caught:
        planning(config, "gpu-11.1GiB:1").require_fit()
    assert "--" not in str(caught.value)
    assert "\n  --context 512\n" in caught.value.message(as_flag)
    planning(config, "gpu-11.1GiB:1", context=512).require_fit()
    with pytest.raises(DeviceError, match=r"\n  batch=\d+\n") as caught:
        planning(config, "h100:1", batch=500).require_fit()
    batch = int(re.search(r"batch=(\d+)", str(caught.value))[1])
    assert 1 < batch < 500
    planning(config, "h100:1", batch=batch).require_fit()


def test_gpt_neo_2_7b_is_planned_onto_a_card_of_3_5_gb_in_int8():
    assert planning("gpt-neo-2.7b", "gpu-3.5GB:1", precision="int8", context=256).facts()["fits"]
