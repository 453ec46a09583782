"""The options of a plan."""

import pytest

from launcher.errors import LaunchError, as_flag
from tests.opening import planning
from tests.originals import NEO_2_7B, write_json


@pytest.mark.parametrize(
    ("options", "option", "as_keywords", "as_flags"),
    [
        ({"devices": "t4:0"}, "devices", "devices 't4:0' is 0 devices", "--devices 't4:0' is 0 devices"),
        ({"devices": "all"}, "devices", "devices is 'all', which", "--devices is 'all', which"),
        ({"mesh": "x:2"}, "mesh", "mesh 'x:2' is not a mesh", "--mesh 'x:2' is not a mesh"),
        ({"mesh": "model:2"}, "mesh", "mesh='data:1,model:2' needs 2", "--mesh data:1,model:2 needs 2"),
        ({"context": 4096}, "context", "context=4096 is longer", "--context 4096 is longer"),
    ],
)
def test_errors_name_options_as_each_interface_does(tmp_path, options, option, as_keywords, as_flags):
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    with pytest.raises(LaunchError, match=f"^{as_keywords}") as caught:
        planning(config, **{"devices": "t4:1", **options}).facts()
    assert caught.value.option == option
    assert "--" not in str(caught.value)
    assert caught.value.message(as_flag).startswith(as_flags)
