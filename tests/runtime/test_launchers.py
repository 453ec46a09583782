"""Runs under real Open MPI and Slurm, where they are installed. TEST_MPI_PATH may name more folders with an mpirun."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest

from tests.clusters import Site, final_state, find_mpirun, private_network, slurm_site
from tests.command import LAUNCH, ROOT, records, write_lines

PROMPT = "a lighthouse"
GREEDY = ("--logprobs", "--temperature", 0, "--max-new-tokens", 4, "--format", "jsonl")
SPLIT = ("--mesh", "model:2")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Joins for real, on a host with four made-up cards, and prints those that JAX is told to start before it fails to.
START_ON_CARDS = """
import contextlib, os, sys
from launcher.devices.nvidia import Card, Nvidia
from launcher.errors import DeviceError
from launcher.options import RunOptions
from launcher.runtime.devices import start_devices
from launcher.runtime.process_group import ProcessGroup
visible = Nvidia(cards=tuple(Card("A100", uuid, 40, 40, (8, 0)) for uuid in "abcd")).devices
group = ProcessGroup.of(RunOptions())
with contextlib.suppress(DeviceError):
    start_devices(visible, None, group)
numbers = sys.modules["jax"].config.values["jax_cuda_visible_devices"].split(",")
os.write(1, f"task {group.cluster.process_id}: {''.join(visible[int(n)].uuid for n in numbers)}\\n".encode())
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_site() as site:
        yield site


@pytest.fixture
def require_right(model):
    """Checks that some output has one result, which is that of one process."""
    (alone,) = model.generate(PROMPT, temperature=0, max_new_tokens=4, logprobs=True)

    def check(output):
        (result,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        assert result["tokens"] == alone.tokens
        np.testing.assert_allclose(result["logprobs"], alone.logprobs, atol=2e-5, rtol=0)

    return check


def predict(tiny, *options):
    return [str(word) for word in (*LAUNCH, "predict", "--config", tiny.folder, PROMPT, *GREEDY, *options)]


@pytest.mark.parametrize("major", [4, 5])
def test_mpirun(tiny, require_right, major):
    mpirun = [find_mpirun(major), "--oversubscribe", "--bind-to", "none", "-np", 2]
    with private_network("mpi") as network:
        result = Site(network, AS_ROOT).run(*mpirun, *predict(tiny, *SPLIT))
    require_right(result.stdout)
    assert "joining as process 1 of 2" in result.stderr


def test_sallocs_shell_runs_alone(slurm, tiny, require_right):
    typed = f"echo $SLURM_NTASKS $SLURM_STEP_NODELIST\n{shlex.join(predict(tiny))}\nexit\n"
    result = slurm.run("salloc", "-n2", stdin=typed, SHELL="/bin/sh", LAUNCH_JOIN_SECONDS=5)
    assert result.stdout.startswith("2 localhost\n")
    require_right(result.stdout)


@pytest.mark.skipif(not shutil.which("script"), reason="a terminal needs script")
def test_the_shell_of_srun_pty_is_alone_but_its_steps_are_not(slurm):
    doctor = shlex.join([*LAUNCH, "doctor", "--json", "cluster"])
    typed = f"{doctor}; srun --overlap -n2 {doctor} </dev/null; exit\n"
    output = slurm.run("script", "-qec", "srun -n2 --pty sh", "/dev/null", stdin=typed, SHELL="/bin/sh").stdout
    assert "process 0 of 1 in this Slurm shell" in output
    assert "process 0 of 2 in this Slurm step" in output and "process 1 of 2 in this Slurm step" in output


@pytest.mark.parametrize("option", ["--gpus-per-task=2", "--gpus-per-node=4"])
def test_tasks_with_several_gpus_each(slurm, option):
    output = slurm.run("srun", "-n2", option, sys.executable, "-c", START_ON_CARDS).stdout
    assert "task 0: ab\n" in output and "task 1: cd\n" in output


def test_the_example_under_sbatch(slurm, tiny, require_right, tmp_path):
    (tmp_path / "scripts").mkdir()
    stand_ins = {"install": 'echo "$LAUNCH_JAX_EXTRA" >installed', "launch": f'exec {shlex.join(LAUNCH)} "$@"'}
    for name, body in stand_ins.items():
        (tmp_path / "scripts" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "scripts" / name).chmod(0o755)
    write_lines(tmp_path / "in.jsonl", [{"prompt": PROMPT}])
    one_node = ("--nodes=1", "--ntasks-per-node=2", "--output=log")
    example = (ROOT / "scripts/example-slurm.sh", tiny.folder, "in.jsonl", "out.jsonl", *GREEDY, *SPLIT)
    job = slurm.run("sbatch", "--parsable", *one_node, *example, cwd=tmp_path).stdout.strip()
    assert final_state(slurm, job) == "COMPLETED", (tmp_path / "log").read_text()
    require_right((tmp_path / "out.jsonl").read_text())
    assert (tmp_path / "installed").read_text() == "cuda12\n"


def test_bench_runs_on_every_task_with_only_a_coordinator(slurm, tiny):
    options = ("--json", "--context", 8, "--batch", 1, "--coordinator", "127.0.0.2:8476", *SPLIT)
    output = slurm.run("srun", "-n2", *LAUNCH, "bench", "--config", tiny.folder, *options).stdout
    assert [row["name"] for row in records(output)] == ["decode", "batch", "prefill"]
