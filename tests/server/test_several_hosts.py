"""`launch serve` on two processes: the first listens and schedules."""

import contextlib
import json
import socket
import subprocess

import pytest

from tests.command import environment
from tests.serving import patched, serving

COMPLETIONS = "/v1/completions"


@contextlib.contextmanager
def two_processes(tiny, mesh):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--mesh", mesh, "--batch", "4", "--coordinator", f"127.0.0.1:{port}", "--processes", "2", "--process-id"]
    command = [*patched(), "serve", "--config", tiny, *options, "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment()) as follower:
        try:
            with serving(tiny, *options, 0) as server:
                yield server, follower
        finally:
            follower.kill()


def test_they_answer_as_one_device_does_and_end_together(tiny, model):
    options = {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "temperature": 1, "ignore_eos": True}
    prompts = [[1, 2, 3], [4] * 70, [5]]
    expected = model.generate(prompts, max_new_tokens=20, **options)
    with two_processes(tiny, "model:2") as (server, follower):
        _, response = server.call(COMPLETIONS, {"prompt": prompts, "max_tokens": 20, **options})
        assert [choice["token_ids"] for choice in response["choices"]] == [each.tokens for each in expected]
        status, response = server.call("/v1/embeddings", {"input": [1]})
        assert (status, response["error"]["code"]) == (400, "unsupported_on_several_hosts")
        server.process.terminate()
        assert (server.process.wait(60), follower.wait(60)) == (0, 0)


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_lost_host_gives_clients_an_error_and_ends_the_server(tiny, is_busy):
    with two_processes(tiny, "data:2") as (server, follower):
        if is_busy:
            client = server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 90, "n": 128, "ignore_eos": True})
            server.wait_for("launch_completions_waiting", lambda count: count > 50)
        follower.kill()
        if is_busy:
            with contextlib.closing(client):
                response = client.getresponse()
                assert response.status == 500
                assert "lost contact" in json.load(response)["error"]["message"]
        assert server.process.wait(60) == 3
