"""The server, through the clients that people use."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import launcher
from tests.command import LAUNCH, refusal
from tests.reference.numpy_model import log_softmax
from tests.serving import patched, serving
from tests.tiny import END, make_tiny, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says `openai`
COMPLETIONS, RUNNING, WAITING = "/v1/completions", "launch_completions_running", "launch_completions_waiting"
GENERATED = 'launch_tokens_total{kind="generated"}'
UNKNOWN, UNSUPPORTED, TOO_LONG = "unknown_parameter", "unsupported_parameter", "context_length_exceeded"
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("served"), "gpt_neo", context=1024)


@pytest.fixture(scope="module")
def model(tiny):
    return launcher.load(tiny)


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--batch", 4, "--max-queue", 40) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def complete(client):
    return lambda prompt, **options: client.completions.create(model="any", prompt=prompt, **options)


def test_prompts_of_each_form_with_several_samples(model, complete):
    texts = ["the thin", "é灯"]
    ids = [model.vocabulary.tokenizer.encode(text).ids for text in texts]
    expected = [each.text for each in model.generate(texts, samples=2, seed=4, temperature=1, max_new_tokens=16)]
    for prompt, count in [(texts, 4), (ids, 4), (texts[0], 2), (ids[0], 2)]:
        response = complete(prompt, n=2, seed=4, best_of=2, presence_penalty=0, logit_bias={}, user="someone")
        assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate(expected[:count]))
        assert response.usage.prompt_tokens == sum(map(len, ids[: count // 2]))
        assert response.usage.completion_tokens == sum(len(choice.token_ids) for choice in response.choices)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_token_as_the_harness_reads_them(tiny, complete, max_tokens):
    prompts = random_prompts(0, [1, 300, 9])
    ends_at_once = next(
        [first, second]
        for first in range(END)
        for second in (1, 2, 3)
        if tiny.logits([first, second])[-1].argmax() == END
    )
    prompts.append(ends_at_once)
    response = complete(prompts, echo=True, logprobs=3, max_tokens=max_tokens, temperature=0)
    assert response.choices[-1].finish_reason == ("stop" if max_tokens else "length")
    for prompt, choice in zip(prompts, response.choices, strict=True):
        tokens, listed = prompt + choice.token_ids, choice.logprobs
        assert len(listed.tokens) == len(listed.text_offset) == len(prompt) + max_tokens
        assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
        for index, expected in enumerate(log_softmax(tiny.logits(tokens))[:-1], 1):
            logprob, top = listed.token_logprobs[index], listed.top_logprobs[index]
            assert logprob == top[listed.tokens[index]] == pytest.approx(expected[tokens[index]], abs=1e-4)
            assert list(top.values())[:3] == pytest.approx(np.sort(expected)[:-4:-1], abs=1e-4)
            assert (logprob == max(top.values())) == (expected.argmax() == tokens[index])


def test_tokens_are_named_and_placed(complete):
    (choice,) = complete("the é a", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.text == "the é a"
    assert choice.logprobs.tokens == ["the", " ", "bytes:\\xc3", "bytes:\\xa9", " a"]
    assert choice.logprobs.text_offset == [0, 3, 4, 4, 5]


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_response(complete, echo):
    options = {"seed": 1, "max_tokens": 200, "logprobs": 2, "echo": echo, "n": 2, "extra_body": {"ignore_eos": True}}
    stop = complete("in", **options).choices[0].text[60:63]
    whole = complete("in", stop=stop, **options)
    *chunks, last = complete("in", stop=stop, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage, whole.choices[0].finish_reason) == ([], whole.usage, "stop")
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, listed in choice.logprobs:
            assert [item for piece in own for item in getattr(piece.logprobs, name)] == listed
    assert len(chunks) > 8


def test_concurrent_requests_with_different_settings_get_their_own_responses(model, complete):
    settings = [{"temperature": 0}, {"temperature": 1, "seed": 2}, {"temperature": 2, "top_p": 0.5, "seed": 3}]
    cases = [(prompt, settings[index % 3]) for index, prompt in enumerate(random_prompts(1, [700, 3, 40, 1, 300] * 4))]
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(pool.map(lambda case: complete(case[0], max_tokens=40, **case[1]).choices[0].text, cases))
    assert texts == [model.generate([prompt], max_new_tokens=40, **options)[0].text for prompt, options in cases]


def test_a_writer_pays_only_for_what_is_new(complete):
    (text,) = random_prompts(2, [500])
    first = complete(text, extra_body={"ignore_eos": True})
    second = complete([*text, *first.choices[0].token_ids, 1, 2])
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 512]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_hang_up_frees_its_places(server, stream):
    before = server.metric(GENERATED)
    busy = server.send(COMPLETIONS, LONG | {"n": 128, "stream": stream})
    server.wait_for(WAITING, lambda count: count > 40)
    status, response = server.call(COMPLETIONS, {"prompt": "b"})
    assert (status, response["error"]["type"]) == (429, "rate_limit_error")
    busy.close()
    server.wait_for(RUNNING, lambda count: count == 0)
    assert server.metric(GENERATED) - before < 100 * 1000
    assert server.call(COMPLETIONS, {"prompt": "b"})[0] == 200


def test_mesh_transformer_jax_clients(server, model):
    context = "the thin a" * 9000
    (expected,) = model.generate(context, temperature=0, max_new_tokens=256, ignore_eos=True, truncate=True)
    assert server.call("/complete", {"context": context, "top_p": 0, "temp": 0.7}) == (
        200,
        {"completion": expected.text},
    )
    for body, words, param in [
        ({"context": "a", "temp": 1}, "Give the text as context, with top_p and temp", None),
        ({"context": [1], "temp": 1, "top_p": 1}, "Give the text as context", None),
        ({"context": "a", "temp": 1, "top_p": 1, "n": 2}, "Give the text as context", None),
        ({"context": "a", "temp": "hot", "top_p": 1}, "temp is 'hot', but it must be a number", "temp"),
    ]:
        status, response = server.call("/complete", body)
        assert (status, response["error"]["param"]) == (400, param)
        assert words in response["error"]["message"]
    assert "temp is -1," in server.call("/complete", {"context": "a", "temp": -1, "top_p": 1})[1]["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "words", "param", "code"),
    [
        ({"frequency_penalty": 3}, 400, "from -2 to 2", "frequency_penalty", None),
        ({"best_of": 3}, 400, "only 1", "best_of", UNSUPPORTED),
        ({"suffix": "end"}, 400, "suffix is 'end'", "suffix", UNSUPPORTED),
        ({"logit_bias": {"a": 2}}, 400, "must be a token id", "logit_bias", None),
        ({"max_token": 3}, 400, "Did you mean 'max_tokens'", "max_token", UNKNOWN),
        ({"\ud800": 3}, 400, "unknown parameter", "\ud800", UNKNOWN),
        ({f"key{number}": 1 for number in range(99)}, 400, "unknown parameter 'key0'", "key0", UNKNOWN),
        ({"max_tokens": -1}, 400, "max_tokens is -1", "max_tokens", None),
        ({"max_tokens": "3"}, 400, "max_tokens is '3', but it must be a whole number", "max_tokens", None),
        ({"top_k": 2.0}, 400, "top_k is 2.0, but it must be a whole number", "top_k", None),
        ({"temperature": True}, 400, "temperature is True, but it must be a number", "temperature", None),
        ({"stop": 1}, 400, "each stop string must be text", "stop", None),
        ({"stop": ["a", 1]}, 400, "each stop string must be text", "stop", None),
        ({"n": 0}, 400, "n is 0", "n", None),
        ({"echo": "yes"}, 400, "true or false", "echo", None),
        ({"best_of": True}, 400, "only 1", "best_of", UNSUPPORTED),
        ({"presence_penalty": False}, 400, "must be a number", "presence_penalty", None),
        ({"stream_options": {"include_usage": 1}}, 400, "include_usage", "stream_options", None),
        ({"logprobs": 21}, 400, "from 0 to 20", "logprobs", None),
        ({"stream_options": {"include_usage": 5}}, 400, "include_usage", "stream_options", None),
        ({"stream_options": {"other": True}}, 400, "include_usage", "stream_options", None),
        ({"prompt": [1] * 1020}, 400, "ask for max_tokens 4", "prompt", TOO_LONG),
        ({"prompt": "a" * 10**6}, 400, "1,000,000 characters", "prompt", TOO_LONG),
        ({"prompt": [[1], "\ud800"]}, 400, "not valid Unicode", "prompt", None),
        ({"prompt": [9999]}, 400, "outside the model's vocabulary", "prompt", None),
        ({"prompt": []}, 400, "empty list", "prompt", None),
        ({"prompt": ["a"] * 43, "n": 3}, 413, "limit is 128", "prompt", None),
        (LONG | {"n": 128, "logprobs": 20}, 413, "log-probabilities", "logprobs", None),
        ({"stop": ["a"] * 65}, 413, "at most 64", "stop", None),
        pytest.param(b" " * (5 << 20), 413, "4 MiB", None, None, id="large"),
        pytest.param(b"[" * 10**5, 400, "not valid JSON", None, None, id="deep"),
        (b"\xff{", 400, "not valid JSON", None, None),
        (b"[]", 400, "JSON object", None, None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests_are_refused_in_openais_form(server, body, status, words, param, code):
    found_status, response = server.call(COMPLETIONS, body)
    assert found_status == status
    assert words in response["error"].pop("message")
    assert response["error"] == {"type": "invalid_request_error", "param": param, "code": code}


def test_null_stands_for_the_default(server):
    greedy = {"prompt": "a", "temperature": 0}
    nulls = dict.fromkeys(["max_tokens", "n", "stop", "echo", "logprobs", "stream_options", "best_of", "unknown"])
    harmless = {"stream_options": {"include_usage": None, "include_obfuscation": False}, "stop": "\ud800"}
    expected = server.call(COMPLETIONS, greedy)[1]["choices"]
    assert server.call(COMPLETIONS, greedy | nulls)[1]["choices"] == expected
    assert server.call(COMPLETIONS, greedy | harmless)[1]["choices"] == expected


def test_no_value_of_any_parameter_causes_a_server_error(server):
    names = "prompt max_tokens n temperature top_p top_k seed stop logprobs repetition_penalty stream_options best_of"
    values = [True, -1, 1.5, 10**400, float("nan"), float("inf"), "", "\0", [], [[]], [None], [[0.5]], {}, {"a": [1]}]
    for name in names.split():
        for value in [*values, "\ud800", {"\ud800": True}]:
            status, response = server.call(COMPLETIONS, {"max_tokens": 1, name: value})
            assert status in (200, 400, 413), (name, value)
            if status != 200:
                assert response["error"]["param"] == name, value


def test_no_depth_of_nesting_causes_a_server_error(server):
    bodies = (b'{"prompt": %s}' % (b"[" * depth + b"]" * depth) for depth in range(960, 1010))
    for body in bodies:
        status, response = server.call(COMPLETIONS, body)
        assert (status, response["error"]["type"]) == (400, "invalid_request_error")


def test_tokenize_and_detokenize(server, model):
    text = "the é灯<|endoftext|>" * 500  # longer than the context
    ids = model.vocabulary.tokenizer.encode(text).ids
    expected = {"count": len(ids), "max_model_len": 1024, "tokens": ids, "token_strs": None, "start_count": 0}
    assert server.call("/tokenize", {"prompt": text}) == (200, expected)
    assert server.call("/tokenize", {"prompt": "in the", "return_token_strs": True})[1]["token_strs"] == ["in", "Ġthe"]
    assert server.call("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    assert server.call("/tokenizer_info")[1]["eos_token"] == "<|endoftext|>"
    for path, body, status, param in [
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, 400, "prompt"),
        ("/tokenize", {"prompt": "a" * 1_000_001}, 413, "prompt"),
        ("/detokenize", {"tokens": [END + 1]}, 400, "tokens"),
        ("/detokenize", {"tokens": [True]}, 400, "tokens"),
        ("/detokenize", {"tokens": [1] * 250_001}, 413, "tokens"),
    ]:
        found_status, response = server.call(path, body)
        assert (found_status, response["error"]["param"]) == (status, param)


def test_models_health_and_metrics(tiny, server, client):
    (listed,) = client.models.list()
    assert (listed.id, listed.mesh) == (tiny.folder.name, {"data": 1, "model": 1})
    assert client.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError, match="/v1/completions"):
        client.responses.create(model="any", input="a")
    with pytest.raises(openai.BadRequestError, match=r"no chat template.*/v1/completions"):
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}])
    assert server.call("/health") == (200, {"status": "ok"})
    assert server.metric('launch_requests_total{route="/health",status="200"}') >= 1


def test_other_sites_cannot_use_a_loopback_server(server):
    for header in [
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example"},
        {"Origin": "http://evil.example"},
        {"Origin": "null"},
    ]:
        status, response = server.call(COMPLETIONS, {}, **header)
        assert status == server.call("/", **header)[0] == 403
        (value,) = header.values()
        assert repr(value) in response["error"]["message"]
    assert server.call("/health", Host="localhost:1")[0] == server.call("/health", Host="[::1]")[0] == 200


def test_an_open_address_or_a_taken_port_is_refused_before_loading(tiny):
    assert "--api-key" in refusal("serve", "--config", tiny, "--host", "0.0.0.0")
    assert "with no path" in refusal("serve", "--config", tiny, "--allow-origin", "example.org/page")
    assert "one name" in refusal("serve", "--config", tiny, "--allow-host", "https://example.org")
    assert "is empty" in refusal("serve", "--config", tiny, "--api-key", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in refusal("serve", "--config", tiny, "--port", taken.getsockname()[1])
    assert "--devices cpu" in refusal("serve", "--config", tiny, "--port", 0, "--devices", "gpu", status=3)


def test_a_key_a_mesh_no_tokenizer_and_a_gentle_end(tmp_path):
    tiny, key = make_tiny(tmp_path, "gptj", context=1024, tokenizer=False), {"Authorization": "Bearer sesame"}
    with serving(tiny, "--api-key", "sesame", "--devices", "cpu:4", "--mesh", "data:2,model:2") as server:
        for wrong in ({}, {"Authorization": "Bearer s\xe9same"}):
            assert [server.call(path, **wrong)[0] for path in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        with socket.create_connection(("127.0.0.1", server.port)) as raw:
            raw.sendall(b"a secret prompt\r\n\r\n")
            assert b" 400 " in raw.recv(100)
        assert (
            "needs a tokenizer" in server.call(COMPLETIONS, {"prompt": "a secret prompt"}, **key)[1]["error"]["message"]
        )

        busy = server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 200, "ignore_eos": True}, **key)
        status, embedded = server.call("/v1/embeddings", {"input": [[1, 2], [3] * 300]}, **key)
        assert (status, len(embedded["data"]), busy.getresponse().status) == (200, 2, 200)

        body = {"prompt": [[1], [2, 3], [4]], "max_tokens": 400, "temperature": 0, "ignore_eos": True, "stream": True}
        response = server.send(COMPLETIONS, body, **key).getresponse()
        server.process.terminate()
        *events, done, _ = response.read().decode().split("\n\n")
        assert (done, server.process.wait(60)) == ("data: [DONE]", 0)
        assert "secret" not in server.process.stderr.read()
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    for index, prompt in enumerate(body["prompt"]):
        tokens = [token for piece in pieces if piece["index"] == index for token in piece["token_ids"]]
        assert tokens == tiny.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
        assert len(tokens) == 400


def test_broken_logits_fail_their_request_and_not_the_next(tmp_path):
    tiny = make_tiny(tmp_path, "gpt_neo", context=1024)
    tiny.tensors["transformer.wpe.weight"][50] = np.nan
    with serving(tiny.save(), "--batch", 4) as server:
        status, response = server.call(COMPLETIONS, {"prompt": [1] * 60})
        assert (status, "not finite" in response["error"]["message"]) == (500, True)
        assert server.call(COMPLETIONS, {"prompt": [1]})[0] == 200


def never_read(server, body):
    """A client that sends a request, and takes only what fits its smallest buffer."""
    client, content = socket.socket(), json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    client.connect(("127.0.0.1", server.port))
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content))
    client.sendall(content)
    return client


@pytest.mark.parametrize("stream", [False, True])
def test_responses_that_nobody_reads_fill_the_queue_until_their_client_is_dropped(tiny, stream):
    body = LONG | {"n": 8, "max_tokens": 400, "logprobs": 20, "stream": stream}
    start = patched("from launcher.server import connections; connections.SECONDS_TO_READ = 6")
    with serving(tiny, "--batch", 4, "--max-queue", 4, start=start) as server:
        server.call(COMPLETIONS, body | {"max_tokens": 9})  # compiles
        with never_read(server, body):
            server.wait_for(GENERATED, lambda count: count == 8 * 409)
            time.sleep(0.2)
            assert server.call(COMPLETIONS, {})[0] == 429
            deadline = time.monotonic() + 60
            while server.call(COMPLETIONS, {"max_tokens": 0})[0] == 429:
                assert time.monotonic() < deadline
                time.sleep(0.1)
        with never_read(server, body):
            server.wait_for(GENERATED, lambda count: count > 8 * 409)
            server.process.terminate()
            assert server.process.wait(60) == 0


def test_more_idle_connections_than_descriptors_stop_nobody(tiny):
    start = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *LAUNCH]
    with serving(tiny, "--batch", 4, start=start) as server, contextlib.ExitStack() as stack:
        streaming = server.send(COMPLETIONS, LONG | {"n": 8, "stream": True}).getresponse()
        for number in range(300):
            idle = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            idle.sendall(b"POST /v1/comp" * (number % 2))
        assert server.call(COMPLETIONS, {"prompt": "a"})[0] == 200
        assert streaming.read().endswith(b"data: [DONE]\n\n")
        server.process.terminate()
        assert server.process.wait(60) == 0
        others = [line for line in server.process.stderr if " POST /v1/completions 200 " not in line]
        assert others == ["finishing the requests in flight; another signal ends them\n"]


FAULTS = """
from launcher.engine.sequence import Sequence
from launcher.server.response import CompletionResponse
def fail_on(token, owner, name, sequence_of):
    original = getattr(owner, name)
    def method(self, *arguments):
        assert sequence_of(self).tokens[0] != token, "a secret prompt"
        return original(self, *arguments)
    setattr(owner, name, method)
fail_on(1, Sequence, "record", lambda sequence: sequence)
fail_on(2, Sequence, "release_delta", lambda sequence: sequence)
fail_on(3, CompletionResponse, "_choice", lambda response: response._sequences[0])
"""


def test_an_unexpected_exception_fails_its_request_and_not_the_server(tiny):
    with serving(tiny, "--batch", 4, start=patched(FAULTS)) as server:
        for token in (1, 2, 3):
            status, response = server.call(COMPLETIONS, {"prompt": [token]})
            assert (status, response["error"]["type"]) == (500, "server_error")
            assert "failed with AssertionError" in response["error"]["message"]
            *_, error, done, _ = server.call(COMPLETIONS, {"prompt": [token], "stream": True})[1].split("\n\n")
            assert "server_error" in error and "secret" not in error and done == "data: [DONE]"
            assert server.call(COMPLETIONS, {"prompt": [4]})[0] == 200
        server.process.terminate()
        assert "secret" not in server.process.stderr.read()


def test_the_harness_gets_the_models_own_scores(server, model):
    harness = pytest.importorskip("lm_eval.models.openai_completions")
    from lm_eval.api.instance import Instance

    remote = harness.LocalCompletionsAPI(base_url=server.url + COMPLETIONS, model="any", max_length=1024, batch_size=2)
    assert remote.tokenizer_backend == "remote"
    pairs = [("in the", " thin"), ("a", " b c"), ("the", " é")]
    scored = remote.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    assert scored == [(pytest.approx(score.logprob), score.greedy) for score in model.score(pairs)]
