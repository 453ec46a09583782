"""Two hosts on this machine."""

import os
import shutil
import socket
import subprocess

import pytest


@pytest.fixture
def two_hosts():
    """The words that start a command on each host, and the coordinator's address. As root, each has its own network."""
    names = [f"launch{os.getpid()}{end}" for end in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True, check=False).returncode
    ):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        yield [[], []], f"127.0.0.1:{port}"
        return
    try:
        commands = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            commands += [
                f"-n {name} {rest}"
                for rest in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names], "10.77.0.1:8476"
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
