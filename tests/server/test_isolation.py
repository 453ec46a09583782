"""What one client can learn of another's prompts, and what one request's failure does to the others."""

import contextlib
import json

import numpy as np
import pytest

from tests.serving import serving
from tests.tiny import make_tiny

COMPLETIONS = "/v1/completions"
SECRET = list(range(80))


def cached_tokens(connection, **parameters):
    body = json.dumps({"prompt": SECRET, "max_tokens": 1, **parameters})
    connection.request("POST", COMPLETIONS, body, {"Authorization": "Bearer key"})
    return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("has_key", [False, True])
def test_pages_are_reused_only_under_one_key_or_on_one_connection(tiny, has_key):
    with serving(tiny, *["--api-key", "key"] * has_key) as server, contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(contextlib.closing(server.connect())) for _ in range(2))
        assert [cached_tokens(each) for each in (first, first, second)] == [0, 64, 64 * has_key]
        asked = [(first, "a"), (second, "a"), (first, "b")]
        assert [cached_tokens(each, prompt_cache_key=key) for each, key in asked] == [0, 64, 0]


def test_broken_logits_fail_their_request_and_not_the_one_beside_it(tmp_path):
    tiny = make_tiny(tmp_path, "gptj", context=2048)
    tiny.tensors["transformer.wte.weight"][7] = np.nan
    tiny.tensors["lm_head.bias"][7] = -100
    long = {"prompt": [1], "max_tokens": 2000, "n": 3, "seed": 0, "ignore_eos": True}
    with serving(tiny.save(), "--batch", 4) as server, contextlib.closing(server.send(COMPLETIONS, long)) as beside:
        server.wait_for("launch_completions_running", lambda count: count == 3)
        status, response = server.call(COMPLETIONS, {"prompt": [7]})
        assert (status, "not finite" in response["error"]["message"]) == (500, True)
        assert json.load(beside.getresponse())["choices"] == server.call(COMPLETIONS, long)[1]["choices"]
