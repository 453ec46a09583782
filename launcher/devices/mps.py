"""NVIDIA's Multi-Process Service, whose server holds a card so that its clients can share it."""

import os
from dataclasses import replace

from launcher.devices.cuda_visibility import Card, Users
from launcher.devices.processes import Process, describe_process
from launcher.devices.sysroot import system_path

_SERVER = "nvidia-cuda-mps"  # as much of nvidia-cuda-mps-server as the kernel keeps for a process's name


def behind_mps(card: Card, clients: Users) -> Card:
    """A card as a new CUDA process finds it: if a server holds it, the server's clients are its users."""
    holders = [describe_process(pid) for pid, _ in card.users]
    server = next(filter(_is_server, holders), None)
    if server is None:
        return card
    users = {pid: used for pid, used in (*card.users, *clients) if pid != server.pid}
    # Another user's server keeps ours waiting until its clients end. Root's may serve all users.
    admits_us = server.uid in (None, 0, os.geteuid())
    return replace(card, users=tuple(users.items()), exclusive=card.exclusive and not admits_us)


def _is_server(process: Process) -> bool:
    if process.command:
        program = process.command.split()[0]
        return os.path.basename(program).startswith(_SERVER)
    # In a container the server is out of sight, but the pipe that leads to it is there.
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"
    return (system_path(folder) / "control").exists()
