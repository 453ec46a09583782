"""What the compiled step does on a mesh, and runs on several processes."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
from collections import Counter

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import launcher
from launcher.config.dialects import bundled_configs, read_config
from launcher.engine.executor import Executor
from launcher.engine.sampler import SamplerStages, SamplingMetadata
from launcher.loader.placement import Placement
from launcher.loader.weights import WeightLoader
from launcher.mesh.axes import shard_size
from launcher.mesh.shapes import WorkShape
from launcher.model.batch import Batch
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kv_cache import LayerCache
from launcher.model.transformer import Transformer
from launcher.model.weights import Attention, Embedding, Layer, LayerNorm, Linear, Mlp, Weights
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.stages import Preflight
from launcher.runtime.process_group import ProcessGroup
from launcher.storage import STORAGES
from tests.command import LAUNCH, environment, launch, records, write_lines
from tests.tiny import FAMILIES, make_tiny, random_prompts

COLLECTIVE = re.compile(
    r"= (\(?\w+\[.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_sums_each_branch_once_and_gathers_only_logits(tmp_path, kernels, family):
    model = launcher.load(make_tiny(tmp_path, family, layers=3, vocab=264), devices="cpu:8", mesh="data:2,model:4")
    model.generate([[1, 2, 3]], max_new_tokens=2)
    texts = {key[0]: program.as_text() for key, program in model.executor.programs.compiled.items()}
    sums = 1 + 3 * (1 if family == "gptj" else 2)  # the embedding's, and the layers'
    for program, expected in {"step": (sums, 0), "sample": (0, 1), "decode_steps": (sums, 1)}.items():
        found = COLLECTIVE.findall(texts[program])
        assert Counter(kind for _, kind in found) == Counter(
            dict(zip(["all-reduce", "all-gather"], expected, strict=True))
        )
        assert all(
            re.match(r"f32\[\d+,48\]" if kind == "all-reduce" else r"f32\[(1|16),512\]", shape) for shape, kind in found
        )
        assert ("launch_cpu" in texts[program]) == (kernels == "numba")


@pytest.mark.parametrize(("platform", "data", "shards"), [("tpu", 4, 8), ("tpu", 1, 32), ("cuda", 1, 1)])
@pytest.mark.parametrize("rows", [4, 256])
def test_gpt_j_6b_lowers_for_accelerators(platform, data, shards, rows):
    spec, mesh, slots = (
        read_config(bundled_configs()["gpt-j-6b"]).spec,
        AbstractMesh((data, shards), ("data", "model")),
        4,
    )
    heads = -(-spec.heads // shards)

    def array(split, *shape, dtype=np.float32):
        whole = [size * mesh.shape[axis] for size, axis in zip(shape, split, strict=False)]
        return jax.ShapeDtypeStruct((*whole, *shape[len(split) :]), dtype, sharding=NamedSharding(mesh, P(*split)))

    def linear(inputs, outputs):
        weight = array(["model"], inputs, outputs, dtype=jax.numpy.bfloat16)
        return Linear(weight, array(["model"], outputs), outputs, STORAGES["bfloat16"])

    norm, hidden, table = (
        LayerNorm(*[array(["model"], 4096)] * 2),
        16384 // shards,
        Embedding(linear(4096, shard_size(spec, "vocab", shards))),
    )
    attention = Attention(norm, linear(4096, 3 * heads * 256), linear(heads * 256, 4096), None)
    layer = Layer(None, attention, Mlp(None, linear(4096, hidden), linear(hidden, 4096), None))
    weights = Weights(table, None, None, array(["model"], 2, 2048, 32), [layer] * 28, norm, table)
    cache = [LayerCache(*[array(["data", "model"], slots, heads, 2048, 256)] * 2)] * 28
    batch = Batch(*(array(["data"], size, dtype=np.int32) for size in (rows, rows, rows, slots + 1, 1, rows, 1)))
    executor = Executor(Transformer(spec, XlaKernels(worth_a_branch=0)), weights, mesh, 50257)
    jitted, arguments = executor.jitted_step(WorkShape(slots, 2048)), (weights, cache, batch)
    if rows == slots:
        per_row, key = array(["data"], rows), array(["data"], rows, 2, dtype=np.uint32)
        settings = SamplingMetadata(batch.tokens, temperature=per_row, key=key, top_k=per_row, top_p=per_row)
        jitted = executor.jitted_decode_steps(SamplerStages(False, True, True, True, False, True, True))
        arguments += (settings, batch.num_seqs)
    module = jax.export.export(jitted, platforms=[platform])(*arguments)
    assert (module.platforms, module.nr_devices) == ((platform,), data * shards)
    assert module.out_avals[-1].shape[0] == data * slots
    assert "custom_call @launch_cpu" not in module.mlir_module()
    # No matrix is widened (256 is the tokens looked up), and no float32 product is left to TensorFloat.
    assert not re.search(r"stablehlo\.convert.*<4096x(?!256x)\d{3,}xbf16>\) ->", module.mlir_module())
    products = re.findall(r"stablehlo\.dot_general.*", module.mlir_module())
    assert all("HIGHEST" in line or line.count("xbf16>") == 2 for line in products) and len(products) > 4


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


@pytest.fixture
def start(two_hosts):
    with contextlib.ExitStack() as stack:

        def start_process(number, *arguments, **settings):
            prefixes, coordinator = two_hosts
            flags = ["--coordinator", coordinator, "--processes", 2, "--process-id", number]
            command = [*prefixes[number], *LAUNCH, "predict", *map(str, (*arguments, *flags))]
            process = subprocess.Popen(command, env=environment(**settings), stdout=-1, stderr=-1, encoding="utf-8")
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.mark.parametrize(("devices", "mesh"), [("cpu", "model:2"), ("cpu:2", "data:2,model:2"), ("cpu", None)])
@pytest.mark.bounds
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
            pieces = tensor.fetch(box)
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
