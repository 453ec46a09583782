"""The group that options and a launcher's settings make. test_launchers.py runs the launchers themselves."""

import os

import pytest

from launcher.devices.slurm import first_node
from launcher.errors import DeviceError, InputError
from launcher.options import RunOptions
from launcher.runtime.devices import settings_to_leave_slice
from launcher.runtime.process_group import ProcessGroup
from tests.hosts import checked

SLURM = {
    "SLURM_JOB_ID": 9, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 8, "SLURM_PROCID": 2,
    "SLURM_STEP_NUM_TASKS": 4, "SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": "n[07-08]",
}  # fmt: skip
MPI = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
MPI_5 = MPI | {
    "PMIX_NAMESPACE": "prterun-gpu-07-191@1",
    "PMIX_SERVER_URI2": "prterun-gpu-07-191@0.1;tcp4://127.0.0.1:5",
}
SLICE = {"TPU_WORKER_HOSTNAMES": "w0,w1,w2,w3", "TPU_WORKER_ID": 2}


@pytest.fixture
def cluster(host, monkeypatch):
    host.add_tpus("v4")

    def under(settings, **options):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        return ProcessGroup.of(RunOptions(**options)).cluster

    return under


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        (SLURM, "n07"),
        (SLURM | {"SLURM_STEP_NUM_NODES": 1}, "127.0.0.1"),
        (SLURM | {"JAX_COORDINATOR_ADDRESS": "head:1"}, "head"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "64487.0;tcp://10.0.0.1,10.1.0.1:46663"}, "10.0.0.1"),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "64487.0;tcp6://[fd00::1,fd01::1]:46663"}, "[fd00::1]"),
        (MPI_5, "gpu-07"),
        (SLURM | MPI_5 | {"SLURM_PROCID": 0}, "gpu-07"),
        (SLICE, "w0"),
    ],
)
def test_each_launcher_says_where_the_first_process_is(cluster, settings, first):
    found = cluster(settings)
    assert (found.processes, found.process_id, found.coordinator.rpartition(":")[0]) == (4, 2, first)
    assert checked("cluster").summary == f"process 2 of 4 in this {found.kind}, whose first is at {found.coordinator}"


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("n[7]", "n7"), ("n[07,09-12].ib,x", "n07.ib"), ("r[1-2]n[3-4]", "r1n3")]
)
def test_slurms_lists_of_nodes(nodes, first):
    assert first_node(nodes) == first


def test_a_jobs_steps_take_other_ports(cluster):
    assert len({cluster(SLURM | {"SLURM_STEP_ID": step}).coordinator for step in range(8)}) == 8


@pytest.mark.parametrize("settings", [SLURM, MPI, SLICE])
def test_the_coordinator_alone_is_enough_under_a_launcher(cluster, settings):
    with pytest.raises(InputError, match="Give all three"):
        cluster({}, coordinator="head:1")
    found = cluster(settings, coordinator="head:1")
    assert (found.processes, found.process_id, found.coordinator) == (4, 2, "head:1")
    with pytest.raises(InputError, match="do not fit this"):
        cluster(settings, coordinator="head:1", processes=3)
    assert cluster(settings, processes=1) is None


def test_a_rank_0_away_from_mpirun_asks_for_its_address(cluster):
    with pytest.raises(DeviceError, match="Give its HOST:PORT as coordinator"):
        cluster(MPI_5 | {"OMPI_COMM_WORLD_RANK": 0})


def test_an_allocations_count_is_not_a_steps(cluster):
    assert cluster({"SLURM_JOB_ID": 9, "SLURM_NTASKS": 8, "SLURM_PROCID": 0}) is None
    assert cluster(SLURM | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0}) is None


@pytest.mark.parametrize(("task", "alone"), [("/bin/bash -l", True), ("zsh", True), ("/bin/sh scripts/launch", False)])
def test_the_shell_of_srun_pty_is_alone_but_a_step_started_from_it_is_not(host, cluster, task, alone):
    host.add_process(900, task)
    assert (cluster(SLURM | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": 900}) is None) == alone


def test_one_host_of_a_slice_can_run_alone(cluster, monkeypatch):
    assert settings_to_leave_slice() == {}
    assert cluster(SLICE, devices="cpu") is None
    for name, value in settings_to_leave_slice().items():
        monkeypatch.setenv(name, value)
    assert (os.environ["TPU_PROCESS_BOUNDS"], os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", "2,2,1")
    assert (cluster({}), checked("tpu").status) == (None, "ok")
