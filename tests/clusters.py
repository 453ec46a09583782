"""Real Open MPI and Slurm, on a network of their own that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.command import environment

SLURM_CONF = """
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
GresTypes=gpu
NodeName=localhost NodeHostname={node} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@dataclass(frozen=True)
class Site:
    """Where a launcher's commands run."""

    prefix: list[str]
    settings: dict[str, str]

    def run(self, *words, status=0, stdin="", cwd=None, **settings):
        command = [*self.prefix, *map(str, words)]
        env = environment(**self.settings | settings)
        result = subprocess.run(
            command, input=stdin, env=env, cwd=cwd, capture_output=True, encoding="utf-8", timeout=300, check=False
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result


@contextlib.contextmanager
def private_network(label):
    """The words that start a command on a new network. The launchers' daemons listen on every address."""
    name = f"launch{os.getpid()}{label}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], check=False).returncode:
        pytest.skip("a network namespace needs root and iproute2")
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        yield ["nsenter", f"--net=/run/netns/{name}"]  # `ip netns exec` would hide /sys/fs/cgroup from slurmd
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=False)


def find_mpirun(major):
    """The mpirun of this version of Open MPI, on the PATH or in a folder of TEST_MPI_PATH."""
    folders = [*os.environ.get("TEST_MPI_PATH", "").split(os.pathsep), *os.get_exec_path()]
    for folder in filter(None, folders):
        if program := shutil.which("mpirun", path=folder):
            version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
            if f"(Open MPI) {major}." in version:
                return program
    return pytest.skip(f"Open MPI {major} is not installed")


@contextlib.contextmanager
def slurm_site():
    """A Slurm of one node, whose four GPUs are links to the null device."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun"))):
        pytest.skip("Slurm is not installed")
    with contextlib.ExitStack() as stack:
        prefix = stack.enter_context(private_network("slurm"))
        # With 127.0.0.1 alone, the C library tells Slurm that this machine has no IPv4.
        subprocess.run([*prefix, "ip", "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="launch-slurm-")))
        folder.chmod(0o755)  # munged refuses a socket that some user could not reach
        _write_settings(folder)
        site = Site(prefix, {"SLURM_CONF": str(folder / "slurm.conf")})
        files = ("key-file", "key"), ("socket", "socket"), ("pid-file", "pid"), ("seed-file", "seed")
        munge_options = [f"--{option}={folder}/munge.{ending}" for option, ending in files]
        stack.enter_context(_daemon(site, folder, "munged", "--foreground", *munge_options))
        _await((folder / "munge.socket").exists, folder)
        stack.enter_context(_daemon(site, folder, "slurmctld", "-D"))
        stack.enter_context(_daemon(site, folder, "slurmd", "-D", "-N", "localhost"))
        _await(lambda: site.run("sinfo", "-h", "-o", "%t", status=None).stdout == "idle\n", folder)
        stack.callback(site.run, "scancel", "--partition", "all", status=None)
        yield site


def final_state(site, job):
    """The state that a batch job ends in. `sbatch --wait` would look only after 2, 10 and 42 seconds."""
    deadline = time.monotonic() + 300
    while True:
        state = site.run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job).stdout.strip()
        if state not in ("PENDING", "RUNNING", "COMPLETING") or time.monotonic() > deadline:
            return state
        time.sleep(0.5)


def _write_settings(folder):
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    for card in range(4):
        (folder / f"gpu{card}").symlink_to(os.devnull)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # no job is confined, but v2 would call systemd
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, node=socket.gethostname().partition(".")[0]))


@contextlib.contextmanager
def _daemon(site, folder, *words):
    with (folder / f"{words[0]}.log").open("w") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen([*site.prefix, *words], env=environment(**site.settings), **streams) as process:
            try:
                yield
            finally:
                process.kill()


def _await(is_ready, folder):
    deadline = time.monotonic() + 60
    while not is_ready():
        assert time.monotonic() < deadline, "\n".join(log.read_text() for log in folder.glob("*.log"))
        time.sleep(0.05)
