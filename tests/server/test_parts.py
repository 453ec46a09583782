"""The server's parts that need no model."""

import asyncio
import logging
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from launcher.cli.serve import _public_name
from launcher.engine.outputs import CompletionDelta, TokenScore
from launcher.sampling_params import SamplingParams
from launcher.server import access_log
from launcher.server.bodies import ChatBody
from launcher.server.chat_response import ChatResponse
from launcher.server.embeddings import Embedder, EmbeddingRequest
from launcher.server.errors import APIError
from launcher.server.pools import Pool
from launcher.server.request import CompletionRequest
from launcher.server.special_text import SpecialTextFilter


def test_a_full_pool_refuses_and_drops_the_calls_of_those_who_left():
    release, calls = threading.Event(), []

    async def crowd():
        pool = Pool("here", threads=1, most_waiting=1)
        slow = asyncio.ensure_future(pool.run(release.wait))
        leaving = asyncio.ensure_future(pool.run(lambda: calls.append("left")))
        await asyncio.sleep(0)
        with pytest.raises(APIError, match="1 requests are waiting here"):
            await pool.run(list)
        leaving.cancel()
        await asyncio.wait([leaving])
        release.set()
        await slow
        await pool.run(lambda: calls.append("stayed"))

    asyncio.run(crowd())
    assert calls == ["stayed"]


def test_inputs_to_embed_count_against_the_queue():
    embedder = Embedder(None, most_waiting=2)
    with embedder.queued(EmbeddingRequest([[1]] * 3, False)), pytest.raises(APIError, match="3 inputs are waiting"):
        embedder.require_room(1)
    embedder.require_room(100)


def test_offsets_follow_the_text_that_is_left():
    def delta(text, tokens, offsets):
        return CompletionDelta(text, [TokenScore(token, 0, (), ()) for token in tokens], offsets, None)

    skipping = SpecialTextFilter({9: "<s>"})
    assert skipping.apply(delta("<s>a<s>b", [1, 2, 9, 3], [0, 2, 4, 7])) == delta("<s>ab", [1, 2, 9, 3], [0, 2, 4, 4])
    assert skipping.apply(delta("<s>c", [9, 4], [8, 11])) == delta("c", [9, 4], [5, 5])


@pytest.mark.parametrize(
    ("marks_words", "options", "expected"),
    [
        (True, {}, "a b"),
        (False, {}, " a b"),
        (True, {"continue_final_message": True}, " a b"),
        (True, {"regex": " a b"}, " a b"),
    ],
)
def test_a_reply_loses_only_the_space_that_marks_its_first_word(marks_words, options, expected):
    body = ChatBody(messages=[{}], stream=True, **options)
    request = CompletionRequest([[1]], SimpleNamespace(params=SamplingParams()), body)
    response = ChatResponse(request, [], SimpleNamespace(name="m", special_texts={}, drops_first_space=marks_words))
    events = [response.body([(0, CompletionDelta(text, [], [], None))], with_usage=False) for text in (" a", " b")]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == expected


def test_clients_are_not_told_a_signed_url():
    assert "secret" not in _public_name("https://user:secret@models.example/a.gguf?signature=secret")


def test_a_log_that_nobody_reads_drops_lines_and_says_so(monkeypatch):
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as reader, open(writing, "w") as writer:
        log = logging.Logger("access", logging.INFO)
        log.addHandler(logging.StreamHandler(writer))
        monkeypatch.setattr(access_log, "log", log)
        monkeypatch.setattr(sys, "stderr", writer)
        request, lines = SimpleNamespace(method="GET", remote="::1"), access_log.AccessLog()
        for _ in range(1000):
            lines.write(request, "a" * 2000, 200, 0)
        written = reader.read(1 << 22).count(b"\n")
        lines.write(request, "/health", 200, 0)
        assert reader.read(1000).startswith(f"{1000 - written} requests are missing".encode())
