"""What the tests of plans share."""

import sys
from importlib.util import find_spec

import pytest

from tests.command import WITHOUT_JAX, launch

needs_mtf = pytest.mark.skipif(not find_spec("mesh_tensorflow"), reason="the extra [mtf] is not installed")


def plan_command(*arguments, **options):
    """With neither JAX nor the network."""
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": "/absent"}
    return launch("plan", *arguments, start=[sys.executable, "-c", WITHOUT_JAX], **offline, **options)
