"""What the compiled step does on a mesh, and runs on several processes."""

import contextlib
import re
import signal
import subprocess
from collections import Counter

import jax
import numpy as np
import pytest

import launcher
from launcher.loader.placement import Placement
from launcher.loader.weights import WeightLoader
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.stages import Preflight
from launcher.runtime.process_group import ProcessGroup
from tests.command import LAUNCH, environment, launch, records, write_lines
from tests.tiny import FAMILIES, make_tiny, random_prompts
from tests.weights_cache import own_weights_cache

COLLECTIVE = re.compile(
    r"= (\(?\w+\[.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_sums_each_branch_once_and_gathers_only_logits(tmp_path, kernels, family):
    model = launcher.load(make_tiny(tmp_path, family, layers=3, vocab=264), devices="cpu:8", mesh="data:2,model:4")
    model.generate([[1, 2, 3]], max_new_tokens=2)
    texts = {key[0]: program.as_text() for key, program in model.executor.programs.compiled.items()}
    sums = 3 * (1 if family == "gptj" else 2)
    expected_counts = {"embed": (1, 0), "layers": (sums, 0), "logits": (0, 1), "sample": (0, 0)}
    if kernels == "numba":
        expected_counts["decode"] = (1 + sums, 1)
    for program, expected in expected_counts.items():
        found = COLLECTIVE.findall(texts[program])
        assert Counter(kind for _, kind in found) == Counter(
            dict(zip(["all-reduce", "all-gather"], expected, strict=True))
        )
        assert all(
            re.match(r"f32\[\d+,48\]" if kind == "all-reduce" else r"f32\[(1|16),512\]", shape) for shape, kind in found
        )
        assert ("launch_cpu" in texts[program]) == (kernels == "numba" and program not in ("embed", "sample"))


@pytest.fixture
def start(two_hosts):
    with contextlib.ExitStack() as stack:

        def start_process(number, *arguments, **settings):
            prefixes, coordinator = two_hosts
            flags = ["--coordinator", coordinator, "--processes", 2, "--process-id", number]
            command = [*prefixes[number], *LAUNCH, "predict", *map(str, (*arguments, *flags))]
            # After a readline, communicate skips what that had buffered, and so may start inside a character.
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
            process = subprocess.Popen(command, env=environment(**settings), **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.mark.parametrize(
    ("devices", "mesh"),
    [pytest.param("cpu", "model:2", marks=pytest.mark.bounds), ("cpu:2", "data:2,model:2"), ("cpu", None)],
)
def test_two_processes_give_one_devices_results_and_one_prints(tmp_path, start, devices, mesh):
    tiny = make_tiny(tmp_path, "gptj", heads=3)
    # Only the first process's share of this matrix fits bfloat16, so the two must agree on its type.
    tiny.tensors["transformer.h.0.mlp.fc_in.weight"][:72].view(np.uint32)[...] &= 0xFFFF0000
    prompts = write_lines(tmp_path / "in.jsonl", [{"prompt": each} for each in random_prompts(0, [3, 30, 1, 9, 14])])
    arguments = ("--config", tiny.save().folder, "--prompts", prompts, "--logprobs", "--seed", 1, "--max-new-tokens", 8)
    processes = [
        start(number, *arguments, "--devices", devices, *(["--mesh", mesh] if mesh else [])) for number in range(2)
    ]
    (printed, log), (silent, _) = (process.communicate(timeout=200) for process in processes)
    assert ([process.returncode for process in processes], silent) == ([0, 0], ""), log
    for together, alone in zip(records(printed), records(launch("predict", *arguments).stdout), strict=True):
        assert together["tokens"] == alone["tokens"]
        for key in ("logprobs", "prompt_logprobs"):
            np.testing.assert_allclose(together[key], alone[key], atol=2e-5, rtol=0)


def test_two_processes_each_cache_their_shard_of_the_rounded_weights(tiny, tmp_path, start):
    settings = own_weights_cache(tmp_path / "cache")
    arguments = ("--config", tiny.folder, "--precision", "int8", "--mesh", "model:2", "a", "--max-new-tokens", 0)
    for verb in ("stored", "took"):
        processes = [start(number, *arguments, **settings) for number in range(2)]
        log, _ = (process.communicate(timeout=200)[1] for process in processes)
        assert [process.returncode for process in processes] == [0, 0], log
        assert f"{verb} the rounded weights" in log
    assert len(list(tmp_path.glob("cache/weights/*.launch"))) == 2


def test_processes_with_other_prompts_stop(tiny, start):
    processes = [start(number, "--config", tiny.folder, f"prompt {number}") for number in range(2)]
    for process in processes:
        assert "other prompts than process 0" in process.communicate(timeout=100)[1]
        assert process.returncode == 2


@pytest.mark.parametrize("change", [0, 0.001])
def test_processes_run_on_copies_of_the_weights_but_stop_if_one_value_differs(tiny, tmp_path, start, change):
    copy = make_tiny(tmp_path, "gpt_neo")
    copy.tensors["transformer.h.1.mlp.c_fc.weight"][100, 7] += change
    folders = tiny.folder, copy.save().folder
    processes = [start(number, "--config", folders[number], "a", "--max-new-tokens", 0) for number in range(2)]
    for process in processes:
        assert ("other weights than process 0" in process.communicate(timeout=100)[1]) == bool(change)
        assert process.returncode == (2 if change else 0)


@pytest.mark.parametrize("number", [0, 1])
def test_a_missing_peer_is_an_error_at_the_deadline(tiny, start, number):
    process = start(number, "--config", tiny.folder, "a", LAUNCH_JOIN_SECONDS=2)
    assert "did not all join within 2 s" in process.communicate(timeout=100)[1]
    assert process.returncode == 3


@pytest.mark.parametrize(("victim", "fate"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_peer_that_dies_or_freezes_ends_the_run(tiny, start, victim, fate):
    arguments = ("--config", tiny.folder, "a", "--samples", 10**6, "--mesh", "model:2", "--format", "jsonl")
    processes = [start(number, *arguments, LAUNCH_SILENCE_SECONDS=4) for number in range(2)]
    assert processes[0].stdout.readline()
    processes[victim].send_signal(fate)
    survivor = processes[1 - victim]
    log = survivor.communicate(timeout=100)[1]
    if (victim, fate) == (1, signal.SIGKILL):
        assert (survivor.returncode, "lost contact" in log) == (3, True), log
    else:  # JAX's own service notices first, and ends the process itself
        assert survivor.returncode != 0
        assert "another task died" in log or "lost contact" in log


def test_a_process_reads_only_its_own_slices(tmp_path, monkeypatch):
    preflight, fetched = Preflight(ModelOptions(str(make_tiny(tmp_path, "gptj", vocab=512).folder)), RunOptions()), []

    def watched(tensor):
        def fetch(box):
            pieces = list(tensor.fetch(box))
            fetched.extend(values.size for _, values in pieces if values.ndim == 2)
            return pieces

        return type(tensor)(tensor.file, tensor.shape, tensor.dtype, fetch)

    mesh = jax.make_mesh((1, 4), ("data", "model"))
    tensors = {name: watched(tensor) for name, tensor in preflight.tensors.items()}
    placement = Placement(mesh)
    placement.own = {2: placement.own[2]}  # as if the other three were another process's
    monkeypatch.setattr(placement, "place", lambda make: make(2))
    WeightLoader(preflight.spec, tensors, "auto", placement, XlaKernels(), ProcessGroup()).load(lambda _: None)
    first_rows = 2 * 48  # of the head and the embedding, which show that they differ
    assert (
        sum(fetched) - first_rows == sum(np.prod(each.shape) for each in tensors.values() if len(each.shape) == 2) / 4
    )
