"""Errors hold their options as data, and each interface spells them in its own way."""

import pickle

import pytest

import launcher
from launcher.errors import Given, InputError, Option, as_flag
from launcher.mesh.shapes import Work
from launcher.server.bodies import CompletionBody
from launcher.server.errors import APIError
from launcher.server.parameters import parse_parameters
from launcher.server.request import completion_request
from launcher.server.served_model import ServedModel
from tests.command import refusal

RULE = ", but it must be a whole number of 0 or more."


def parse_completion(content, model):
    return completion_request(parse_parameters(CompletionBody, content), ServedModel(model, "tiny", Work(1, 96), None))


def test_python_names_the_keyword(model):
    with pytest.raises(launcher.InputError, match=r"^max_new_tokens is -1") as raised:
        model.generate("a", max_new_tokens=-1)
    assert str(raised.value) == "max_new_tokens is -1" + RULE
    assert (raised.value.option, raised.value.value) == ("max_new_tokens", -1)


def test_the_command_line_names_the_flag(tiny):
    message = refusal("predict", "--config", tiny, "a", "--max-new-tokens", -1)
    assert message == f"error: --max-new-tokens is -1{RULE}\n"


def test_the_server_names_the_parameter(model):
    with pytest.raises(APIError, match=r"^max_tokens is -1") as raised:
        parse_completion(b'{"max_tokens": -1}', model)
    assert str(raised.value) == "max_tokens is -1" + RULE
    assert (raised.value.status, raised.value.param) == (400, "max_tokens")


def test_advice_is_spelt_too_but_is_not_at_fault(model):
    with pytest.raises(launcher.InputError, match="ask for max_new_tokens=6, or add truncate=True to") as raised:
        model.generate([[1] * 90], max_new_tokens=20)
    assert "ask for --max-new-tokens 6, or add --truncate to" in raised.value.message(as_flag)
    assert (raised.value.option, raised.value.value) == (None, None)
    with pytest.raises(APIError, match="ask for max_tokens 6, or add truncate to"):
        parse_completion(b'{"prompt": %a, "max_tokens": 20}' % ([1] * 90), model)


def test_a_value_that_looks_like_an_option_is_quoted_as_it_is(model):
    with pytest.raises(launcher.InputError, match=r"^seed is '--top-k', but") as raised:
        model.generate("a", seed="--top-k")
    assert (raised.value.option, raised.value.value) == ("seed", "--top-k")
    assert InputError(Given("top_p", "top_k")).message(as_flag) == "--top-p is 'top_k'"
    with pytest.raises(APIError, match=r"^stop is \['--top-k', '--max-new-tokens', 1\], but") as raised:
        parse_completion(b'{"stop": ["--top-k", "--max-new-tokens", 1]}', model)
    assert raised.value.param == "stop"


@pytest.mark.parametrize("kind", [launcher.LaunchError, launcher.InputError, launcher.DeviceError])
def test_an_error_survives_pickling(kind):
    error = kind(Given("top_k", -1), ". Leave out ", Option("top_p"), ", or use ", Option("devices", "cpu"), ".")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.option, copy.value) == (kind, "top_k", -1)
    assert str(copy) == "top_k is -1. Leave out top_p, or use devices='cpu'."
    assert copy.message(as_flag) == "--top-k is -1. Leave out --top-p, or use --devices cpu."
