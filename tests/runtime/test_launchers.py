"""Runs under real Open MPI and Slurm, where they are installed. TEST_MPI_PATH may name more folders with an mpirun."""

import json
import shlex
import shutil
import sys

import pytest

from tests.clusters import Site, find_mpirun, private_network, slurm_site
from tests.command import LAUNCH, ROOT, records, write_lines

GREEDY = ("--temperature", 0, "--max-new-tokens", 4, "--format", "jsonl")
SPLIT = ("--mesh", "model:2")
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Joins for real, on a host with four made-up cards, and prints those that the process gets.
JOIN_WITH_CARDS = """
import os
from launcher.devices.nvidia import Nvidia, Card
from launcher.options import RunOptions
from launcher.runtime.process_group import ProcessGroup
cards = tuple(Card("A100", uuid, 40, 40, (8, 0)) for uuid in "abcd")
group = ProcessGroup.of(RunOptions())
own = group.join(Nvidia(cards=cards).devices)
os.write(1, f"{group.cluster.process_id}={','.join(card.uuid + str(card.index) for card in own)}\\n".encode())
"""


@pytest.fixture(scope="module")
def slurm():
    with slurm_site() as site:
        yield site


@pytest.fixture
def expected(model):
    return model.generate("a", temperature=0, max_new_tokens=4)[0].tokens


def predict(tiny, *options):
    return [str(word) for word in (*LAUNCH, "predict", "--config", tiny.folder, "a", *GREEDY, *options)]


def tokens(output):
    (record,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return record["tokens"]


@pytest.mark.parametrize("major", [4, 5])
def test_mpirun(tiny, expected, major):
    mpirun = [find_mpirun(major), "--oversubscribe", "--bind-to", "none", "-np", 2]
    with private_network("mpi") as network:
        result = Site(network, AS_ROOT).run(*mpirun, *predict(tiny, *SPLIT))
    assert tokens(result.stdout) == expected
    assert "joining as process 1 of 2" in result.stderr


def test_sallocs_shell_runs_alone(slurm, tiny, expected):
    typed = f"echo $SLURM_NTASKS $SLURM_STEP_NODELIST\n{shlex.join(predict(tiny))}\nexit\n"
    result = slurm.run("salloc", "-n2", stdin=typed, SHELL="/bin/sh", LAUNCH_JOIN_SECONDS=5)
    assert result.stdout.startswith("2 localhost\n")
    assert tokens(result.stdout) == expected


@pytest.mark.skipif(not shutil.which("script"), reason="a terminal needs script")
def test_the_shell_of_srun_pty_is_alone_but_its_steps_are_not(slurm):
    doctor = shlex.join([*LAUNCH, "doctor", "--json", "cluster"])
    typed = f"{doctor}; srun --overlap -n2 {doctor} </dev/null; exit\n"
    output = slurm.run("script", "-qec", "srun -n2 --pty sh", "/dev/null", stdin=typed, SHELL="/bin/sh").stdout
    assert "process 0 of 1 in this Slurm shell" in output
    assert "process 0 of 2 in this Slurm step" in output and "process 1 of 2 in this Slurm step" in output


@pytest.mark.parametrize(
    ("option", "cards"), [("--gpus-per-task=2", ["0=a0,b1", "1=c0,d1"]), ("--gpus-per-node=4", ["0=a0,b1", "1=c2,d3"])]
)
def test_tasks_with_several_gpus_each(slurm, option, cards):
    assert sorted(slurm.run("srun", "-n2", option, sys.executable, "-c", JOIN_WITH_CARDS).stdout.split()) == cards


def test_the_example_under_sbatch(slurm, tiny, expected, tmp_path):
    (tmp_path / "scripts").mkdir()
    stand_ins = {"install": 'echo "$LAUNCH_JAX_EXTRA" >installed', "launch": f'exec {shlex.join(LAUNCH)} "$@"'}
    for name, body in stand_ins.items():
        (tmp_path / "scripts" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "scripts" / name).chmod(0o755)
    write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}])
    one_node = ("--nodes=1", "--ntasks-per-node=2", "--output=log")
    example = (ROOT / "scripts/example-slurm.sh", tiny.folder, "in.jsonl", "out.jsonl", *GREEDY, *SPLIT)
    status = slurm.run("sbatch", "--wait", *one_node, *example, cwd=tmp_path, status=None).returncode
    assert status == 0, (tmp_path / "log").read_text()
    assert tokens((tmp_path / "out.jsonl").read_text()) == expected
    assert (tmp_path / "installed").read_text() == "cuda12\n"


def test_bench_runs_on_every_task_with_only_a_coordinator(slurm, tiny):
    options = ("--json", "--context", 8, "--batch", 1, "--coordinator", "127.0.0.2:8476", *SPLIT)
    output = slurm.run("srun", "-n2", *LAUNCH, "bench", "--config", tiny.folder, *options).stdout
    assert [row["name"] for row in records(output)] == ["decode", "batch", "prefill"]
