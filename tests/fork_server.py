"""Starts `launch` by forking a process that has done its imports, which are most of what a short command costs.

Each command still has a process, streams, folder and environment of its own, and imports JAX by itself.
"""

import atexit
import gc
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

SECONDS = 300
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "OPENBLAS_", "NPY_", "TZ")
_MUST_NOT_BE_IMPORTED = {"jax", "numba", "huggingface_hub", "fsspec"}  # they read the environment on import


class ForkServer:
    """The tests' end. It runs one command at a time, and ends when they do."""

    def __init__(self, environment):
        self._environment = environment
        self._lock = threading.Lock()
        self._connection = None

    def run(self, arguments, environment, stdin, cwd, without_jax, limits):
        """The finished command, or None if it needs a fresh Python or another is running."""
        if _startup_settings(environment) != _startup_settings(self._environment):
            return None
        if not self._lock.acquire(blocking=False):
            return None
        request = {
            "arguments": arguments,
            "environment": environment,
            "folder": os.path.abspath(cwd or "."),
            "without_jax": without_jax,
            "limits": limits,
        }
        try:
            return self._run(request, stdin)
        except BaseException:
            self._connection = None  # an answer may still be on its way
            raise
        finally:
            self._lock.release()

    def _run(self, request, stdin):
        self._connection = self._connection or self._start()
        their_input, our_input = os.pipe()
        our_output, their_output = os.pipe()
        our_errors, their_errors = os.pipe()
        theirs = [their_input, their_output, their_errors]
        socket.send_fds(self._connection, [b"!"], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self._connection.sendall(json.dumps(request).encode() + b"\n")
        with ThreadPoolExecutor(3) as pool:
            pool.submit(_write, our_input, stdin)  # a command need not read it all
            output = pool.submit(_read, our_output)
            errors = pool.submit(_read, our_errors)
        status = int(self._connection.recv(16))
        return subprocess.CompletedProcess(request["arguments"], status, output.result(), errors.result())

    def _start(self):
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", __file__, str(theirs.fileno())]
            # Its streams are pipes too, so that Python sets them up as it would the command's.
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            server = subprocess.Popen(command, env=self._environment, pass_fds=[theirs.fileno()], **pipes)
        atexit.register(server.wait)
        atexit.register(server.kill)  # which runs first
        assert ours.recv(1), server.stderr.read().decode()
        return ours


def _startup_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


def _write(descriptor, text):
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)


def _read(descriptor):
    with open(descriptor, encoding="utf-8") as file:
        return file.read()


def _serve(connection):
    """Forks for each request. It returns only in a child, with that child's request and streams."""
    connection.sendall(b"!")
    while True:
        mark, streams, _, _ = socket.recv_fds(connection, 1, 3)
        if not mark:
            sys.exit()
        with connection.makefile("rb") as file:
            request = json.loads(file.readline())
        child = os.fork()
        if not child:
            connection.close()
            return request, streams
        for descriptor in streams:
            os.close(descriptor)
        _, status = os.waitpid(child, 0)
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _become(request, streams):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = ["launch", *request["arguments"]]
    if request["without_jax"]:
        sys.modules["jax"] = None
    for kind, most in request["limits"]:
        resource.setrlimit(kind, (most, most))
    signal.alarm(SECONDS)


def _main():
    import typer

    import launcher.cli.prediction  # noqa: F401 - with it comes all that runs before JAX
    from launcher.cli import app, entry

    typer.main.get_command(app.app)
    assert not _MUST_NOT_BE_IMPORTED & set(sys.modules)
    gc.freeze()  # or each child would walk, and so copy, all of it as it ends
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
    entry.main()


if __name__ == "__main__":
    _main()
