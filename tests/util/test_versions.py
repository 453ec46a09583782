"""The bounds on the libraries whose private interfaces we use."""

import configparser
import re

import pytest

from launcher.errors import DeviceError
from launcher.util.versions import TESTED_VERSIONS, require_tested
from tests.command import ROOT


@pytest.mark.parametrize("package", ["jax", "numba", "llvmlite"])
def test_the_package_requires_the_tested_versions(package):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert package + TESTED_VERSIONS[package] in setup["options"]["install_requires"].splitlines()


@pytest.mark.parametrize("version", ["0.10.1", "0.13.0", "0.13.0.dev1"])
def test_a_version_outside_the_bounds_is_refused_with_the_command_that_mends_it(version):
    require_tested("jax", "0.10.2")
    require_tested("jax", "0.12.1.dev1")
    bounds = re.escape(TESTED_VERSIONS["jax"])
    with pytest.raises(DeviceError, match=f"^jax {version} .* {bounds}\n.* -m pip install 'jax{bounds}'$"):
        require_tested("jax", version)
