"""Runs `launch serve` on a free loopback port."""

import contextlib
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection

from tests.command import environment


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, path, body=None, **headers):
        """The connection, before its response is read."""
        connection = self.connect()
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def call(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            assert not any(name.lower().startswith("access-control") for name in response.headers)
            is_json = "json" in response.headers["Content-Type"]
            return response.status, json.load(response) if is_json else response.read().decode()

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (\S+)", self.call("/metrics")[1], re.MULTILINE)[1])

    def wait_for(self, name, is_reached):
        deadline = time.monotonic() + 60
        while not is_reached(self.metric(name)):
            assert time.monotonic() < deadline, name
            time.sleep(0.005)


def patched(code=""):
    """The command that starts `launch` after this code. It compiles the rarer controls only if they are used."""
    lazy = "from launcher.cli.serve import _WARM_UPS; _WARM_UPS.pop()"
    return [sys.executable, "-c", f"{lazy}\n{code}\nfrom launcher.cli.app import main; main()"]


@contextlib.contextmanager
def serving(config, *options, start=None, ready=r"listening on http://.*:(\d+)"):
    """A server whose log has come to `ready`, a pattern with the port."""
    command = [*(start or patched()), "serve", "--config", config, "--port", "0", *map(str, options)]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, env=environment()) as process:
        try:
            yield Server(process, int(read_until(process, ready)[1]))
        finally:
            process.kill()


def read_until(process, pattern):
    log = ""
    while not (found := re.search(pattern, log)):
        log += (line := process.stderr.readline())
        assert line, log
    return found
