"""Input past a limit, strings at random, and runs that are killed."""

import json
import pickle
import random
import resource
import struct
import subprocess
import sys
import zipfile

import pytest

from launcher import InputError
from launcher.checkpoints.formats import tf_bundle
from launcher.devices.catalogue import named_hardware
from launcher.devices.request import DeviceRequest
from launcher.mesh.axes import MeshShape
from tests.command import LAUNCH, environment, launch
from tests.opening import headers
from tests.originals import damaged_versions, save_as_gpt_neo, write_bundle
from tests.tiny import make_tiny

LARGE = 8 << 30  # as a hole, it takes no disk


def capped():
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


def sparse(start, end=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(LARGE)
            file.seek(0, 2)
            file.write(end)

    return write


def written(content):
    return lambda path: path.write_bytes(content)


def zipped_pickle(content):
    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", content)

    return write


def doubling_tuples():
    """An OrderedDict whose key would take 2 ** 99 steps to hash."""
    return b"\x80\x02ccollections\nOrderedDict\n)" + b"q\x00h\x00\x86" * 99 + b"N\x86\x85\x85R" + pickle.STOP


ALIASES = b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(99))
ZIP_END = struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 1, 1, 3 << 30, 0, 0)
PAST_A_LIMIT = {
    "a large config": ("--config", "a.yaml", sparse(b"family: gpt2\n"), "over the limit"),
    "deep YAML": ("--config", "a.yaml", written(b"a: " + b"[" * 500_000), "nested too deeply"),
    "deep JSON": ("--config", "a.json", written(b"[" * 500_000), "nested too deeply"),
    "aliases": ("--config", "a.yaml", written(ALIASES), "alias"),
    "many layers": ("--config", "a.json", written(b'{"model_type": "gpt2", "n_layer": 1e9}'), "1 to 4,096"),
    "a large header": ("--checkpoint", "a.bin", sparse(struct.pack("<Q", 3 << 30) + b"{"), "header is over"),
    "a large directory": ("--checkpoint", "a.bin", sparse(b"PK\x03\x04", ZIP_END), "directory is over"),
    "a large index": ("--checkpoint", "a.index", sparse(b""), "is over"),
    "many Flax values": ("--checkpoint", "a.bin", sparse(b"\x81\xa1a\xdd\xff\xff\xff\xff"), "entries"),
    "deep Flax": ("--checkpoint", "a.bin", written(b"\x81\xa1a" * 100_000), "recursion"),
    "a slow pickle": ("--checkpoint", "a.bin", zipped_pickle(doubling_tuples()), "state_dict"),
    "a large tokenizer": ("--tokenizer", "tokenizer.json", sparse(b"{"), "over the limit"),
    "a large prompt": ("--prompt", "a.txt", sparse(b"a" * 5_000_000), "over the limit"),
    "a long line": ("--prompts", "a.jsonl", sparse(b"a"), "over the limit"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize(("option", "name", "write", "words"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_little_time_and_memory(tiny, tmp_path, option, name, write, words):
    write(tmp_path / name)
    options = {"--config": tiny.folder, option: tmp_path / name}
    command = [*LAUNCH, "predict", "text", *(word for pair in options.items() for word in pair)]
    settings = environment()
    result = subprocess.run(command, env=settings, preexec_fn=capped, capture_output=True, text=True, check=False)
    (tmp_path / name).unlink()
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_random_mesh_and_device_strings_are_refused_or_mean_what_they_say():
    words = ["data", "model", "cpu", "gpu", "tpu", "h100", "v3", "GiB", *":::,,-- .02348", "٣", "²", "9" * 5000, "\0"]
    chance, accepted = random.Random(0), set()
    for _ in range(60_000):
        text = "".join(chance.choices(words, k=chance.randint(0, 5)))
        for parse in (MeshShape.parse, DeviceRequest.parse, named_hardware):
            try:
                result = parse(text)
            except InputError as error:
                assert len(str(error)) < 400
                continue
            accepted.add(type(result))
            if isinstance(result, MeshShape):
                assert result.size > 0 and MeshShape.parse(str(result)) == result
            elif isinstance(result, DeviceRequest):
                assert text.strip().replace(" ", "").startswith(result.platform) and result.cpu_count > 0
            elif result is not None:
                assert [device.index for device in result] == list(range(len(result))) != []
    assert {MeshShape, DeviceRequest, tuple} <= accepted


def test_a_bundle_index_that_is_wrong_under_its_checksums(tiny, tmp_path, monkeypatch):
    """A flipped bit never gets past a block's checksum, so this takes that check away."""
    write_bundle(tmp_path / "model", list(tiny.tensors.items())[:3])
    require = tf_bundle.require
    monkeypatch.setattr(tf_bundle, "require", lambda holds, why: "checksum" in why or require(holds, why))
    refused = 0
    for _ in damaged_versions(tmp_path / "model.index", 1500):
        try:
            weights = [each for each in headers(tmp_path / "model.index").values() if each.dtype == "float32"]
            assert all(tensor.read().shape == tensor.shape for tensor in weights)
        except InputError:
            refused += 1
    assert 300 < refused < 1500


@pytest.mark.parametrize("command", ["convert", "plan"])
def test_a_run_that_is_killed_as_it_writes_leaves_nothing_that_passes_for_output(tiny, tmp_path, command):
    config, output = save_as_gpt_neo(tiny, tmp_path / "run"), tmp_path / "out"
    inputs = {path: path.read_bytes() for path in config.parent.iterdir()}
    arguments = (command, "--config", config, "--output", output, *["--to", "safetensors"] * (command == "convert"))
    killed = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); from launcher.cli.app import main; main()"
    launch(*arguments, start=[sys.executable, "-c", killed], status=-9)
    assert [path.name[:15] for path in sorted(tmp_path.iterdir())] == [".out.unfinished", "run"]
    launch(*arguments)
    assert output.exists() and {path: path.read_bytes() for path in config.parent.iterdir()} == inputs


def test_paths_as_people_have_them(tmp_path):
    """A tilde, spaces, symlinked files, and a relative path in a config that is run from another folder."""
    tiny, home = make_tiny(tmp_path / "store"), tmp_path / "my home"
    (linked := home / "my runs/run 1").mkdir(parents=True)
    for path in tiny.folder.iterdir():
        (linked / path.name).symlink_to(path)
    sizes = {"family": "GPT2", "layers": 2, "heads": 4, "width": "48", "vocab_size": 262, "context": 96}
    (home / "a model.yaml").write_text(json.dumps(sizes | {"checkpoint": "my runs/run 1"}))
    (home / "a prompt").write_text("in the\n")
    options = ("--temperature", 0, "--max-new-tokens", 1)
    typed = launch("predict", "--config", "~/a model.yaml", "--prompt", "~/a prompt", *options, HOME=home, cwd="/")
    assert typed.stdout == launch("predict", "--config", tiny, "in the", *options).stdout
