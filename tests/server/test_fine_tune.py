"""Chat, steering, embeddings and other sites' pages, on one server of a fine-tune with a chat template."""

import base64
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

import launcher
from tests.chatting import START, STOP, make_chatty, user
from tests.reference.numpy_model import log_softmax
from tests.serving import patched, read_until, serving
from tests.tiny import byte_tokenizer, random_prompts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says `openai`
CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
SITE = "https://writer.example"
MESSAGES = [user("in the\né")]
PROMPT = [START, *byte_tokenizer().encode("user\nin the\né").ids, STOP, *byte_tokenizer().encode("\n").ids]
PROMPT += [START, *byte_tokenizer().encode("assistant\n").ids]
LOADS_WHEN_TOLD = """
import sys
from launcher.cli import serve
load = serve._load
serve._load = lambda preflight: sys.stdin.readline() and load(preflight)
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_chatty(tmp_path_factory.mktemp("chatty"))


@pytest.fixture(scope="module")
def model(tiny):
    return launcher.load(tiny)


@pytest.fixture(scope="module")
def started(tiny):
    """The server, and what it answered before it was loaded."""
    options = ["--max-queue", 8, "--allow-origin", "HTTPS://writer.example:443/", "--allow-host", "models.example"]
    with serving(tiny, *options, start=patched(LOADS_WHEN_TOLD), ready=r":(\d+) answers 503") as server:
        early = {path: server.call(path) for path in ("/health", "/", "/v1/models")}
        early[CHAT] = server.call(CHAT, {"messages": MESSAGES})
        print(file=server.process.stdin, flush=True)
        read_until(server.process, "listening on")
        yield server, early


@pytest.fixture(scope="module")
def server(started):
    return started[0]


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="a-secret-key", max_retries=0) as client:
        yield client


@pytest.fixture
def chat(client):
    return lambda messages=MESSAGES, **options: client.chat.completions.create(model="m", messages=messages, **options)


def test_it_answers_503_while_it_loads(started):
    server, early = started
    assert early["/health"] == (503, {"status": "loading"})
    assert early["/"][0] == server.call("/health")[0] == 200
    for status, response in (early["/v1/models"], early[CHAT]):
        assert (status, response["error"]["code"]) == (503, "model_loading")


def test_the_log_has_each_request_and_nothing_that_a_client_wrote(server, chat):
    chat([user("a secret")], max_tokens=1, user="a secret")
    server.call("/v1/models/secret?key=secret", **{"User-Agent": "secret"})
    server.call("/secret%0A%1B")
    log = read_until(server.process, "GET other 404").string
    assert re.search(r"^20\S+Z 127.0.0.1 POST /v1/chat/completions 200 [\d.]+ s$", log, re.MULTILINE)
    assert "GET /v1/models/{name} 404" in log
    assert "secret" not in log


def test_a_chat_is_the_completion_of_its_template(tiny, server, chat):
    parts = [{"type": "text", "text": "in the"}, {"type": "text", "text": "é"}]
    response = chat([user(parts)], temperature=0, max_completion_tokens=9, logprobs=True, top_logprobs=2)
    (choice,) = response.choices
    expected = log_softmax(tiny.logits(PROMPT + choice.token_ids))[len(PROMPT) - 1 : -1]
    assert server.call("/tokenize", {"messages": MESSAGES})[1]["tokens"] == PROMPT
    assert choice.token_ids == expected.argmax(1).tolist()
    assert (response.object, choice.message.role, choice.finish_reason) == ("chat.completion", "assistant", "length")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(PROMPT), 9)
    listed = choice.logprobs.content
    assert choice.message.content == b"".join(bytes(entry.bytes) for entry in listed).decode(errors="replace")
    for entry, row in zip(listed, expected, strict=True):
        found = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert found == pytest.approx(np.sort(row)[[-1, -1, -2]], abs=1e-4)


def test_a_streamed_chat_adds_up_to_the_whole_one_and_fills_the_context(client, chat):
    options = {"seed": 3, "n": 2, "logprobs": True, "extra_body": {"ignore_eos": True}}
    whole = chat(**options)
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=MESSAGES, stream_options=usage, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"}
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 2 * (96 - len(PROMPT))
    for ours, streamed in zip(whole.choices, joined.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", ours.message.content)
        assert streamed.logprobs.content == ours.logprobs.content


def test_a_reply_has_no_special_tokens_but_may_stop_at_one(chat, client):
    biased = {"logit_bias": {STOP: 100}, "max_tokens": 3}
    (skipped,) = chat(**biased).choices
    assert (skipped.message.content, skipped.token_ids) == ("", [STOP] * 3)
    assert chat(**biased, extra_body={"skip_special_tokens": False}).choices[0].message.content == "<|im_end|>" * 3
    assert chat(**biased, stop="<|im_end|>").choices[0].finish_reason == "stop"
    assert client.completions.create(model="m", prompt="a", **biased).choices[0].text == "<|im_end|>" * 3


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's, as it sends its own parsed message back
def test_structured_output(client, chat):
    class Lamp(pydantic.BaseModel):
        colour: Literal["red", "green"]
        lit: bool

    parsed = client.chat.completions.parse(model="m", messages=MESSAGES, response_format=Lamp, n=3, seed=0)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [Lamp] * 3
    followed = chat([*MESSAGES, parsed.choices[0].message], max_tokens=1, extra_body={"truncate": True})
    assert followed.usage.completion_tokens == 1
    closing = {byte_tokenizer().token_to_id("}"): 100}
    (choice,) = chat(response_format={"type": "json_object"}, logit_bias=closing).choices
    assert json.loads(choice.message.content) == {}
    chunks = chat(stream=True, extra_body={"guided_regex": "[0-9]{3}-(yes|no)"})
    assert re.fullmatch("[0-9]{3}-(yes|no)", "".join(chunk.choices[0].delta.content for chunk in chunks))
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "lamp"}}})
    assert refusal.value.param == "response_format"


def test_controls_reach_the_sampler(tiny, chat):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {5: 4}}
    (choice,) = chat(max_tokens=30, **penalties, extra_body={"min_p": 1, "ignore_eos": True}).choices
    counts = np.zeros(STOP + 1)
    for token, logits in zip(
        choice.token_ids, tiny.logits(PROMPT + choice.token_ids)[len(PROMPT) - 1 : -1], strict=True
    ):
        logits[5] += 4
        assert token == (logits - 0.5 * (counts > 0) - 0.7 * counts).argmax()
        counts[token] += 1
    (choice,) = chat(logit_bias={5: 99}, extra_body={"stop_token_ids": [5], "min_tokens": 4}).choices
    assert (choice.token_ids.index(5), choice.finish_reason) == (4, "stop")


def test_beams_come_best_first(tiny, chat):
    choices = chat(n=3, max_tokens=6, logprobs=True, extra_body={"use_beam_search": True, "min_tokens": 6}).choices
    totals = []
    for choice in choices:
        rows = log_softmax(tiny.logits(PROMPT + choice.token_ids))[len(PROMPT) - 1 : -1]
        totals.append(rows[range(6), choice.token_ids].sum())
        assert sum(entry.logprob for entry in choice.logprobs.content) == pytest.approx(totals[-1], abs=1e-3)
    assert totals[0] > totals[1] > totals[2]


def test_controls_that_leave_no_token_are_the_clients_error(server):
    status, response = server.call("/v1/completions", {"prompt": "a", "regex": "a", "ban": ["a"]})
    assert (status, response["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize(
    ("messages", "status", "words"),
    [
        (None, 400, "messages is missing"),
        ([], 400, "one message or more"),
        (["a"], 400, "messages[0] is 'a'"),
        ([{"role": "<|im_end|>", "content": "a"}], 400, "messages[0].role"),
        ([user("a"), user(None)], 400, "messages[1].content is None"),
        ([user([{"type": "image_url", "image_url": {}}])], 400, "reads only text"),
        ([user("a", tool_calls=[{}])], 400, "only role, content and name"),
        ([user("\ud800")], 400, "not valid Unicode"),
        ([user("a" * 200)], 400, "the context of 96"),
        ([user("a" * 10**6)], 400, "too many for the context"),
        ([user("a")] * 1025, 413, "over 1,024 messages"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_messages(server, messages, status, words):
    found_status, response = server.call(CHAT, {"messages": messages})
    assert (found_status, response["error"]["param"]) == (status, "messages")
    assert words in response["error"]["message"]


def test_embeddings_in_each_form_beside_a_completion(server, client, model, chat):
    inputs = random_prompts(0, [96, 1, 90, 80, 7])
    expected = [each.hidden_states[-1].mean(0) for each in model.forward(inputs, hidden_states=True)]
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(chat, seed=0, n=4)
        response = client.embeddings.create(model="m", input=inputs)  # the client asks for base64
    assert beside.result().choices == chat(seed=0, n=4).choices
    assert ([each.index for each in response.data], response.usage.total_tokens) == ([0, 1, 2, 3, 4], 274)
    np.testing.assert_allclose([each.embedding for each in response.data], expected, atol=1e-5)
    (listed,) = server.call(EMBEDDINGS, {"input": "the", "dimensions": 48})[1]["data"]
    (packed,) = server.call(EMBEDDINGS, {"input": ["the"], "encoding_format": "base64"})[1]["data"]
    assert listed["embedding"] == np.frombuffer(base64.b64decode(packed["embedding"]), "<f4").tolist()
    for body, status, param in [
        ({}, 400, "input"),
        ({"input": ["a", ""]}, 400, "input"),
        ({"input": [1] * 97}, 400, "input"),
        ({"input": ["a"] * 129}, 413, "input"),
        ({"input": "a", "dimensions": 8}, 400, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
    ]:
        found_status, refusal = server.call(EMBEDDINGS, body)
        assert (found_status, refusal["error"]["param"]) == (status, param)


def test_an_allowed_site_can_read_responses_and_no_other_can(server):
    def answer(method, body=None, **headers):
        with contextlib.closing(server.connect()) as connection:
            connection.request(method, CHAT, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.headers

    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    status, headers = answer("OPTIONS", Origin=SITE, **asking)
    assert (status, headers["Access-Control-Allow-Origin"], headers["Vary"]) == (204, SITE, "Origin")
    assert headers["Access-Control-Allow-Headers"] == "authorization,content-type"
    for body, expected in [({"messages": MESSAGES, "stream": True}, 200), ({"messages": []}, 400)]:
        status, headers = answer("POST", body, Origin=SITE)
        assert (status, headers["Access-Control-Allow-Origin"]) == (expected, SITE)
    for other in (f"{SITE}.evil.example", f"{SITE}:8", "http://writer.example", "null"):
        for status, headers in (answer("OPTIONS", Origin=other, **asking), answer("POST", {"n": 1}, Origin=other)):
            assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)


def test_a_proxy_may_use_an_allowed_name(server):
    assert server.call("/health", Host="Models.example:8443")[0] == 200
    assert server.call("/health", Host="models.example", Origin="https://models.example")[0] == 200
    assert server.call("/health", Host="a.models.example")[0] == 403
