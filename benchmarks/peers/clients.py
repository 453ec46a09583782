"""16 clients at once on `launch serve`, beside the engine alone and llama.cpp's server."""

import asyncio
import contextlib
import json
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import aiohttp
import numpy as np

import launcher
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import token_stream
from benchmarks.peers.entrants import gguf_of
from launcher.devices.cpu import usable_cores
from tests.serving import Server, serving

CLIENTS = 16
REQUESTS = 48
PROMPT_TOKENS = 32
NEW_TOKENS = 64


@contextlib.contextmanager
def llama_server(program: Path, model: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--port", port, "--parallel", CLIENTS, "--ctx-size", 256 * CLIENTS, "--threads", usable_cores()
    command = [program, "--model", gguf_of(model, "float32"), *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(process, port)
            status = None
            while status != 200 and process.poll() is None:
                time.sleep(0.2)
                with contextlib.suppress(ConnectionError):
                    status = server.send("/health").getresponse().status
            yield server
        finally:
            process.kill()


async def load(url: str, prompts: list[list[int]]) -> tuple[list[str], list[float]]:
    """Each client sends its next request when its last one ends. Gives the texts, and the times to a first token."""
    texts = [""] * len(prompts)
    waits = []
    waiting = iter(enumerate(prompts))
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}

    async def client(session: aiohttp.ClientSession) -> None:
        for index, prompt in waiting:
            started = time.perf_counter()
            arrivals = []
            async with session.post(f"{url}/v1/completions", json={"prompt": prompt, **options}) as response:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        texts[index] += json.loads(line[6:])["choices"][0]["text"]
                        arrivals.append(time.perf_counter())
            waits.append(arrivals[0] - started)

    async with aiohttp.ClientSession(
        raise_for_status=True, connector=aiohttp.TCPConnector(force_close=True)
    ) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return texts, waits


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--llama-server", type=Path, help="the program, compiled for this machine")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    model = launcher.load(arguments.model, devices="cpu")
    tokens = token_stream(arguments.text, arguments.model)
    greedy = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    seconds = defaultdict(list)
    waits = defaultdict(list)
    same = defaultdict(list)
    with contextlib.ExitStack() as stack:
        servers = {"launch serve": stack.enter_context(serving(arguments.model, "--devices", "cpu"))}
        if arguments.llama_server:
            servers["llama.cpp's server"] = stack.enter_context(llama_server(arguments.llama_server, arguments.model))
        for number in range(arguments.rounds + 1):  # round 0 warms them up
            prompts = [list(islice(tokens, PROMPT_TOKENS)) for _ in range(REQUESTS if number else CLIENTS)]
            started = time.perf_counter()
            expected = [each.text for each in model.generate(prompts, **greedy)]
            seconds["launch, with no server"].append(time.perf_counter() - started)
            if not number:
                expected = [model.generate([prompt], **greedy)[0].text for prompt in prompts]
            for label, server in servers.items():
                started = time.perf_counter()
                texts, own_waits = asyncio.run(load(server.url, prompts))
                seconds[label].append(time.perf_counter() - started)
                if number:
                    waits[label] += own_waits
                same[label] += [text == wanted for text, wanted in zip(texts, expected, strict=True)]
    print("| Engine | Tokens/s | First token, median | 99th percentile | Same text |\n" + "|---" * 5 + "|")
    for label, times in seconds.items():
        cells = [""] * 3
        if label in servers:
            cells = [f"{wait:.2f} s" for wait in np.percentile(waits[label], [50, 99])]
            cells.append(f"{sum(same[label])} of {len(same[label])}")
        print(f"| {label} | {REQUESTS * NEW_TOKENS / np.mean(times[1:]):.0f} | {' | '.join(cells)} |")
