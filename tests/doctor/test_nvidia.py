"""NVIDIA machines that work though they look broken, or are broken only in part, on a stand-in for NVML."""

import os
from functools import partial

import pynvml
import pytest

from launcher.devices.host import Host
from launcher.errors import BusyError, DeviceError
from tests.hosts import GIB, FakeCard, add_gpus, admitted, checked

EXCLUSIVE = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS


@pytest.fixture
def gpus(host, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")  # it would get a notice
    return partial(add_gpus, host, monkeypatch)


@pytest.mark.parametrize(("driver", "cuda", "extra"), [("470.256.02", 12040, "cuda12"), ("535.1", 13000, "cuda13")])
def test_a_forward_compatibility_package_counts_as_the_driver(gpus, driver, cuda, extra):
    gpus(FakeCard("GPU-a"), driver=driver, cuda=cuda, plugin=extra)
    assert (admitted().devices[0].backend, admitted().notices, Host().jax_extra()) == ("cuda", (), extra)
    gpus(FakeCard("GPU-a"), driver=driver, cuda=cuda - 1000, plugin=extra)
    with pytest.raises(DeviceError, match=r"too old|does not suit"):
        admitted()


@pytest.mark.parametrize(
    ("cards", "visible"),
    [
        ([], None),
        ([FakeCard("GPU-a", error=pynvml.NVML_ERROR_NO_PERMISSION)], None),
        ([FakeCard("GPU-a")], "NoDevFiles"),
    ],
)
def test_a_slurm_job_without_gpus_is_told_to_ask_for_one(gpus, monkeypatch, cards, visible):
    gpus(*cards)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert admitted().notices == ("running on the CPU: this Slurm job was given no GPU",)
    assert "--gpus 1" in checked("gpu").fix
    with pytest.raises(DeviceError, match="given no GPU"):
        admitted("gpu")


def test_a_slurm_job_whose_gpu_does_not_answer_stops(gpus, monkeypatch):
    gpus()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    with pytest.raises(DeviceError, match="driver does not work"):
        admitted()


def test_an_mps_server_admits_more_clients(host, gpus):
    host.add_process(900, "/usr/bin/nvidia-cuda-mps-server", uid=os.geteuid())
    host.add_process(901, "python train.py")
    card = FakeCard("GPU-a", users={900: 1 << 25}, mode=EXCLUSIVE)
    gpus(card)
    assert (admitted("gpu:0").devices[0].backend, admitted().notices) == ("cuda", ())
    card.mps_clients = {901: GIB}
    (notice,) = admitted("gpu:0").notices
    assert "train.py" in notice


def test_another_users_mps_server_is_busy_only_while_it_has_clients(host, gpus):
    host.add_process(900, "nvidia-cuda-mps-server", uid=os.geteuid() + 1)
    card = FakeCard("GPU-a", users={900: 1 << 25}, mode=EXCLUSIVE)
    gpus(card)
    assert admitted().devices[0].backend == "cuda"
    card.mps_clients = {901: GIB}
    with pytest.raises(BusyError, match="kill 901"):
        admitted()


def test_in_a_container_mps_is_known_by_its_pipe(host, gpus, monkeypatch):
    gpus(FakeCard("GPU-a", users={2**22 + 1: 1 << 25}, mode=EXCLUSIVE))  # past the kernel's last pid
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "/mps")
    with pytest.raises(BusyError):
        admitted()
    host.write("/mps/control")
    assert admitted().devices[0].backend == "cuda"


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN])
def test_one_failed_card_leaves_the_others_usable(gpus, monkeypatch, error):
    gpus(FakeCard("GPU-a"), FakeCard("GPU-b", error=error), FakeCard("GPU-c"))
    admission = admitted()
    assert [(card.index, card.uuid) for card in admission.devices] == [(0, "GPU-a"), (1, "GPU-c")]
    assert "GPU 1 has failed" in admission.notices[0]
    assert checked("gpu").fix.startswith("export CUDA_VISIBLE_DEVICES=GPU-a,GPU-c ")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-c")
    assert admitted().notices == ()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(DeviceError, match="GPU 1 has failed"):
        admitted()


def test_a_machine_whose_only_card_has_failed_stops_the_run(gpus):
    gpus(FakeCard("GPU-a", error=pynvml.NVML_ERROR_GPU_IS_LOST))
    with pytest.raises(DeviceError, match=r"(?s)GPU 0 has failed.*restart"):
        admitted()


def test_wsl2s_names_that_are_no_text(gpus):
    garbage = b"\xf8\x95\xa0\x81\x8e"
    gpus(FakeCard("GPU-a", garbage, 24 * GIB, (8, 6)), FakeCard("GPU-b", garbage), driver="555.85", plugin="cuda12")
    kinds = [card.kind for card in admitted().devices]
    assert kinds == ["unnamed NVIDIA card (sm_86, 24 GiB)", "unnamed NVIDIA card (sm_90, 80 GiB)"]
    assert Host().jax_extra() == "cuda12"  # what the install asks
