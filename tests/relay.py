"""Stands between a browser and `launch serve`, so that a test can script a completion or take the server away."""

import contextlib
import json
import math
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "open-sesame"
HANG_UP = object()


def choice(text, *tokens):
    """An event of a stream. Each token is (name, probability, {alternative: probability}); the last has the text."""
    tokens = tokens or [(text, 0.5, {" other": 0.25, " third": 0.125})]
    likeliest = [{**others, name: probability} for name, probability, others in tokens]
    logprobs = {
        "tokens": [name for name, _, _ in tokens],
        "token_logprobs": [math.log(probability) for _, probability, _ in tokens],
        "top_logprobs": [{name: math.log(value) for name, value in each.items()} for each in likeliest],
        "text_offset": [0] * len(tokens),
    }
    return {"choices": [{"text": text, "logprobs": logprobs, "finish_reason": None}]}


class Relay(ThreadingHTTPServer):
    """Each has a port of its own, and so gives the page an empty storage."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.real_server = server
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.adds_key = True
        self.is_down = False
        self.refusal = None  # a status and a message, for every call of the API
        self.completions = []  # the bodies that were posted
        self.streams = queue.SimpleQueue()

    def stream(self, *events):
        """Scripts the next completion, which stays open for what is put in the returned queue."""
        stream = queue.SimpleQueue()
        for event in events:
            stream.put(event)
        self.streams.put(stream)
        return stream

    def will_write(self, *texts):
        self.stream(*map(choice, texts), "[DONE]")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        relay = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_api = self.path != "/" and not self.path.startswith("/page/")
        if is_api and relay.is_down:
            return
        is_completion = self.path == "/v1/completions"
        if is_completion:
            relay.completions.append(json.loads(body))
        with contextlib.suppress(ConnectionError, queue.Empty):  # the page may hang up
            if is_api and relay.refusal:
                status, message = relay.refusal
                self._answer(status, {}, json.dumps({"error": {"message": message}}).encode())
            elif is_completion and not relay.streams.empty():
                self._play(relay.streams.get())
            else:
                self._forward(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass

    def _answer(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _forward(self, body):
        headers = dict(self.headers)
        if self.server.adds_key:
            headers["Authorization"] = f"Bearer {KEY}"
        with contextlib.closing(self.server.real_server.connect()) as connection:
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            self._answer(response.status, response.headers, response.read())

    def _play(self, stream):
        self._answer(200, {"Content-Type": "text/event-stream"})
        event = None
        while event != "[DONE]":
            event = stream.get(timeout=60)
            if event is HANG_UP:
                return
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"data: {data}\n\n".encode())


@contextlib.contextmanager
def relaying(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
