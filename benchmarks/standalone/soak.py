"""Loads a server of its own on loopback with good, malformed and abandoned requests, and with bursts past its queue."""

import asyncio
import json
import random
import time
from collections import Counter
from itertools import islice

import aiohttp

import launcher
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import token_stream
from tests.serving import Server, serving

CLIENTS = 12
QUEUE = 32
BURST = 100
SECONDS_BETWEEN_BURSTS = 30
SETTINGS = [{"temperature": 0}, {"temperature": 0.9, "seed": 1}, {"temperature": 1, "top_p": 0.8, "seed": 2}]
MALFORMED = [b"{", b"[]", b'{"prompt": [-1]}', b'{"n": 999}', b'{"best_of": 4}', b"\xff" * 100, b" " * (5 << 20)]


class Soak:
    def __init__(self, server: Server, cases: list[tuple[dict, str]], seconds: float) -> None:
        self.server = server
        self.cases = cases
        self.end = time.monotonic() + seconds
        self.url = f"{server.url}/v1/completions"
        self.outcomes = Counter()
        self.memory = []

    async def ask(self, session: aiohttp.ClientSession) -> None:
        (body, expected) = random.choice(self.cases)
        stream = random.random() < 0.5
        async with session.post(self.url, json=body | {"stream": stream}) as response:
            content = await response.text()
        if response.status != 200:
            self.outcomes[f"status {response.status}"] += 1
            return
        bodies = [event.removeprefix("data: ") for event in content.split("\n\n")[:-2]] if stream else [content]
        text = "".join(json.loads(each)["choices"][0]["text"] for each in bodies)
        self.outcomes["right" if text == expected else "WRONG"] += 1

    async def client(self, session: aiohttp.ClientSession) -> None:
        while time.monotonic() < self.end:
            if (fate := random.random()) < 0.15:
                async with session.post(self.url, data=random.choice(MALFORMED)) as response:
                    self.outcomes[f"malformed, status {response.status}"] += 1
                continue
            try:
                await asyncio.wait_for(self.ask(session), random.uniform(0, 0.5) if fate < 0.4 else 120)
            except TimeoutError:
                self.outcomes["hung up" if fate < 0.4 else "LOST"] += 1
            await asyncio.sleep(0.05)

    async def bursts(self, session: aiohttp.ClientSession) -> None:
        while time.monotonic() < self.end:
            await asyncio.gather(asyncio.sleep(SECONDS_BETWEEN_BURSTS), *(self.ask(session) for _ in range(BURST)))
            self.memory.append(round(self.server.metric("process_resident_memory_bytes") / 1e6))

    async def run(self) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(self.bursts(session), *(self.client(session) for _ in range(CLIENTS)))


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--model", default="gpt-neo-125m")
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    model = launcher.load(arguments.model)
    tokens = token_stream(arguments.text, arguments.model)
    cases = []
    for settings in SETTINGS * 20:
        prompt = list(islice(tokens, random.choice([3, 20, 60, 300])))
        count = random.choice([1, 8, 30, 60])
        (alone,) = model.generate([prompt], max_new_tokens=count, **settings)
        cases.append(({"prompt": prompt, "max_tokens": count, **settings}, alone.text))
    with serving(arguments.model, "--max-queue", QUEUE) as server:
        soak = Soak(server, cases, arguments.seconds)
        asyncio.run(soak.run())
        server.wait_for("launch_completions_running", lambda count: count == 0)
    print(f"{dict(sorted(soak.outcomes.items()))}\nMB after each burst: {soak.memory}")
