"""Remote files, on stand-ins on loopback for web servers, buckets and proxies."""

import gc
import io
import random
import socket
import traceback
from importlib.util import find_spec

import h5py
import numpy as np
import pytest

from launcher import InputError
from launcher.checkpoints import remote, web
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.identity import files_digest
from launcher.checkpoints.remote import RemotePath
from launcher.errors import LaunchError
from tests.command import launch, refusal
from tests.opening import GPT2_YAML, converted_here, opened, packed_flax
from tests.originals import NEO_2_7B, write_json
from tests.storage import DENIAL
from tests.tiny import make_tiny
from tests.torch_files import save_torch


def test_an_open_file_reads_as_a_local_one_through_failed_requests(tmp_path, storage):
    chance = random.Random(0)
    content = chance.randbytes(100_000)
    (tmp_path / "a.bin").write_bytes(content)
    local = io.BytesIO(content)
    with RemotePath.parse(f"{storage.address}/a.bin").open() as file:
        for _ in range(100):
            place = chance.randrange(110_000)
            size = chance.choice([-1, 0, 1, 4096, 40_000])
            assert file.seek(place) == local.seek(place)
            assert file.read(size) == local.read(size)
            assert file.tell() == local.tell()
    assert storage.reads > 40  # so some have failed


def test_a_server_that_ignores_ranges_is_refused(tmp_path, storage):
    (tmp_path / "a.bin").write_bytes(bytes(100_000))
    path = RemotePath.parse(f"{storage.address}/a.bin")
    storage.has_ranges = False
    with path.open() as file, pytest.raises(InputError, match="does not give parts of files"):
        file.read(8)


@pytest.mark.parametrize("name", ["a.bin", "a.h5", "a.msgpack"])
def test_formats_whose_headers_are_found_by_seeking(tmp_path, storage, name):
    arrays = {key: np.random.default_rng(seed).random((90, 90), "f") for seed, key in enumerate("ab")}
    save_torch(arrays, tmp_path / "a.bin")
    (tmp_path / "a.msgpack").write_bytes(packed_flax(arrays))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    tensors = Checkpoint(PlainFolder(RemotePath.parse(storage.address)), name).tensors
    np.testing.assert_equal({key: tensor.read() for key, tensor in tensors.items()}, arrays)


def test_no_garbage_is_collected_while_h5py_waits_for_a_download(tmp_path, storage):
    """Freeing one of its objects in the downloading thread would deadlock."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["a"] = np.zeros(3)
    collecting = []
    storage.allows = lambda *_: collecting.append(gc.isenabled()) or True
    assert Checkpoint(PlainFolder(RemotePath.parse(storage.address)), "a.h5").tensors
    assert not collecting[-1]
    assert gc.isenabled()


SECRET = "c2VjcmV0c2VjcmV0"
QUERY = f"Credential=key%2F2027%2Fs3&Signature={SECRET}%2B%7E%3D"  # aiohttp would spell three of these otherwise


def signs(query, ending=""):
    """A server's rule: only GET, with this very query, and perhaps of one file."""
    return lambda method, address: method == "GET" and address.query == query and address.path.endswith(ending)


def all_that_is_shown(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["a.ggml", "a.yml", "a.GGUF", "a.index", f"a.safetensors?{QUERY}"])
def test_a_web_address_with_a_known_ending_is_a_file(name):
    assert not RemotePath.parse(f"http://127.0.0.1/{name}").is_dir()
    assert RemotePath.parse(f"http://127.0.0.1/gpt-neo-1.3b?name={name}").is_dir()


def test_a_signed_folder_runs_and_its_secret_is_in_no_output_or_record(tmp_path, storage):
    tiny = make_tiny(tmp_path / "bucket/run", "gpt_neo")
    storage.allows = signs(QUERY)
    storage.is_flaky = False
    output = tmp_path / "results/out.jsonl"
    output.parent.mkdir()
    address = f"{storage.address}/bucket/run?{QUERY}".replace("//", f"//me:{SECRET}@")
    arguments = ("--config", address, "--checkpoint", address, "--tokenizer", address, "--verbose")
    results = [
        launch("predict", *arguments, "a", "--max-new-tokens", 1, "--output", output, **storage.settings),
        launch("plan", *arguments, **storage.settings),
        launch("doctor", *arguments, "checkpoint", "tokenizer", **storage.settings),
        launch("plan", "--config", write_json(tmp_path / "a.json", NEO_2_7B), "--checkpoint", address, status=None),
    ]
    stored = [path.read_text() for path in output.parent.iterdir()]
    assert f"{storage.address}/bucket/run/model.safetensors" in "".join(stored)
    assert SECRET not in "".join([*stored, *(each.stdout + each.stderr for each in results)])
    # A new signature is for the same weights, so a run can be resumed under it.
    first = files_digest(opened(address).source)
    storage.allows = signs("Signature=renewed")
    assert files_digest(opened(f"{storage.address}/bucket/run?Signature=renewed").source) == first
    assert tiny.folder / "model.safetensors" in {path for path, _, _ in storage.served}


@pytest.mark.parametrize("target", ["gguf", "orbax"])
def test_signed_weights_are_the_local_ones(tmp_path, storage, target):
    local = converted_here(make_tiny(tmp_path / "source"), tmp_path / f"bucket/a b.{target}", target)
    storage.allows = signs(QUERY, ".gguf" if target == "gguf" else "")  # a signature for one file refuses all others
    storage.is_flaky = False
    tensors = opened(f"{storage.address}/bucket/a%20b.{target}?{QUERY}").tensors
    for name, tensor in opened(local).tensors.items():
        np.testing.assert_array_equal(tensors[name].read(), tensor.read())
    storage.allows = signs("expired")
    with pytest.raises(InputError, match="may have expired") as caught:
        tensors["embedding.weight"].read()
    assert SECRET not in all_that_is_shown(caught)


@pytest.mark.parametrize("path", ["run", "run/model.safetensors", "run/config.json"])
def test_a_refused_signature_gives_the_servers_reason(tmp_path, storage, path):
    make_tiny(tmp_path / "bucket/run")
    storage.allows = signs("another")
    with pytest.raises(InputError, match=f"no access.*403 Forbidden: AccessDenied: {DENIAL}.*expired") as caught:
        opened(f"{storage.address}/bucket/{path}?{QUERY}")
    assert SECRET not in all_that_is_shown(caught)


def test_a_configs_signed_checkpoint_is_not_shown(tmp_path, storage):
    config = make_tiny(tmp_path / "beside").folder / "a.yaml"
    config.write_text(f"{GPT2_YAML}checkpoint: {storage.address}/elsewhere?{QUERY}")
    with pytest.raises(InputError, match="elsewhere', which is not on this machine"):
        opened(config)


def test_only_silence_ends_a_read(monkeypatch):
    monkeypatch.setattr(web, "_SILENT_SECONDS", 0.05)
    monkeypatch.setattr(remote, "_PAUSES", ())
    with socket.create_server(("127.0.0.1", 0)) as silent:
        path = RemotePath.parse(f"http://127.0.0.1:{silent.getsockname()[1]}/a.bin?{QUERY}")
        with pytest.raises(LaunchError, match=r"cannot fetch.*Timeout") as caught:
            path.read_range(0, 1)
    assert SECRET not in all_that_is_shown(caught)
    assert path.fs._session.timeout.total is None


@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
def test_through_a_proxy_and_the_cause_of_a_403(tmp_path, storage, scheme):
    if scheme != "http" and not find_spec({"gs": "gcsfs", "s3": "s3fs"}[scheme]):
        pytest.skip("its extra is not installed")
    make_tiny(tmp_path / "bucket/run")
    storage.is_flaky = False
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and does not listen, so only the proxy can answer
        server = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = storage.settings | {"STORAGE_EMULATOR_HOST": server, "FSSPEC_S3_ENDPOINT_URL": server}
        settings |= {"http_proxy": storage.address, "NO_PROXY": "", "no_proxy": ""}
        address = f"{server}/bucket/run" if scheme == "http" else f"{scheme}://bucket/run"
        launch("convert", "--config", address, "--to", "safetensors", "--output", tmp_path / "out", **settings)
        assert all(request.startswith(server) for request in storage.requests)
        storage.allows = lambda *_: False
        message = refusal("predict", "--config", address, "a", **settings)
    assert f"no access to {address}" in message
    assert DENIAL in message
    assert "FSSPEC" not in message  # it is anonymous already
