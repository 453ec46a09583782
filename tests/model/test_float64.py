"""The source's float64 forward pass, against the tests' own."""

import numpy as np
import pytest

from launcher.model.float64 import Float64Model
from tests.opening import opened
from tests.reference.numpy_model import ACTIVATIONS, log_softmax
from tests.tiny import FAMILIES, make_tiny, random_prompts


def float64_model(config):
    preflight = opened(config)
    return Float64Model(preflight.spec, {name: tensor.read() for name, tensor in preflight.tensors.items()})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, family):
    tiny = make_tiny(tmp_path, family)
    (tokens,) = random_prompts(0, [40])
    np.testing.assert_allclose(float64_model(tiny).logprobs(tokens), log_softmax(tiny.logits(tokens)), atol=1e-11)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(tmp_path, activation):
    tiny = make_tiny(tmp_path, activation_function=activation)
    np.testing.assert_allclose(float64_model(tiny).logprobs([3, 9]), log_softmax(tiny.logits([3, 9])), atol=1e-11)
