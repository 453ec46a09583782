"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.adapters import PREFIX, check_tensors, preflight_of, random_lora, save_adapter, saved_as
from tests.command import launch, refusal
from tests.opening import shard
from tests.tiny import make_tiny

COMMIT = "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        content = None
        for repository, folder in {self.server.repository: self.server.folder, **self.server.others}.items():
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            if self.path.startswith(f"/api/models/{repository}"):
                content = json.dumps({"id": repository, "siblings": [{"rfilename": name} for name in files]}).encode()
            elif self.path.startswith(f"/{repository}/resolve/"):
                content = files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    tiny = make_tiny(tmp_path / "repository")
    shard(tiny)
    for spare in ("pytorch_model.bin", "tf_model.h5", "vocab.json", "README.md"):
        (tiny.folder / spare).write_text("not needed")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tiny.folder, []
        server.repository = "owner/tiny"
        server.others = {}  # more repositories, with their folders
        server.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": tmp_path / "cache",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def downloaded(hub):
    return {path.rpartition("/")[2] for method, path in hub.requests if method == "GET" and "/resolve/" in path}


def test_only_the_needed_files_are_fetched_and_only_once(hub):
    arguments = ("a", "--temperature", 0, "--format", "jsonl")
    first = launch("predict", "--config", "owner/tiny", *arguments, **hub.settings)
    assert first.stdout == launch("predict", "--config", hub.folder, *arguments).stdout
    shards = {f"model-{index}.safetensors" for index in range(3)}
    assert downloaded(hub) == {"config.json", "tokenizer.json", "model.safetensors.index.json", *shards}
    hub.requests.clear()
    assert launch("predict", "--config", "owner/tiny", *arguments, **hub.settings).stdout == first.stdout
    sizes = "family: gpt2\nlayers: 2\nheads: 4\nwidth: 48\nvocab_size: 262\ncontext: 96\n"
    (named := hub.folder.with_name("as the bundled ones.yaml")).write_text(sizes + "checkpoint: owner/tiny")
    assert launch("predict", "--config", named, *arguments, **hub.settings).stdout == first.stdout
    assert hub.requests == []


def test_a_bad_prompt_or_the_doctor_fetches_no_weights(hub):
    assert "--truncate" in refusal("predict", "--config", "owner/tiny", "x" * 200, **hub.settings)
    assert "not downloaded" in launch("doctor", "--config", "owner/tiny", "checkpoint", "fit", **hub.settings).stdout
    assert "config.json" in downloaded(hub)
    assert not any(name.endswith(".safetensors") for name in downloaded(hub))


def test_a_revision_is_asked_for_once_and_then_pinned(hub):
    launch("doctor", "--config", "owner/tiny", "--revision", "v2", "tokenizer", **hub.settings)
    revisions = [path.split("/")[4] for method, path in hub.requests if method == "HEAD"]
    assert revisions[0] == "v2"
    assert set(revisions[1:]) == {COMMIT}


def test_a_training_step_of_a_bundled_name_takes_every_file_from_its_branch(hub):
    shutil.rmtree(hub.folder)
    make_tiny(hub.folder, "gpt_neox", layers=6, heads=8, head_dim=64, context=2048, rotary_pct=0.25)
    hub.repository = "EleutherAI/pythia-70m"
    launch("doctor", "--config", "pythia-70m", "--revision", "step3000", "tokenizer", **hub.settings)
    assert downloaded(hub) == {"config.json", "tokenizer.json"}
    revisions = [path.split("/")[4] for method, path in hub.requests if method == "HEAD"]
    assert revisions[0] == "step3000"
    assert set(revisions[1:]) == {COMMIT}


def test_an_unknown_model_is_bad_input_and_no_network_is_a_failure(hub):
    assert "neither a path here nor a model" in refusal("predict", "--config", "owner/absent", "a", **hub.settings)
    hub.shutdown()
    hub.server_close()
    assert "cannot fetch owner/tiny" in refusal("predict", "--config", "owner/tiny", "a", status=1, **hub.settings)


def test_settings_on_the_hub_are_fetched_even_if_the_weights_were_cached_without_them(hub):
    launch("convert", "--config", "owner/tiny", "--to", "orbax", "--output", hub.folder.with_name("a"), **hub.settings)
    (hub.folder / "generation_config.json").write_text('{"penalty_alpha": 4}')
    settings = hub.settings | {"LAUNCH_CACHE_DIR": hub.folder.with_name("no listing")}
    assert "penalty_alpha is 4" in refusal("predict", "--config", "owner/tiny", "a", **settings)


def test_an_adapter_and_its_base_by_hub_id(hub, tmp_path):
    base = make_tiny(tmp_path / "local copy")
    tensors, merged = random_lora(base)
    for name in ("transformer.wte.weight", "lm_head.weight"):  # two more tokens than the base's config has
        tensors[PREFIX + name] = merged[name] = merged[name][[*range(len(merged[name])), 0, 1]]
    named = {"base_model_name_or_path": "owner/tiny", "revision": "v2"}
    hub.others["owner/lora"] = save_adapter(tmp_path / "lora", tensors, **named)
    assert "owner/lora" in launch("plan", "--config", "owner/lora", **hub.settings).stdout
    assert not any(name.startswith("model-") for name in downloaded(hub))
    assert any(path.startswith("/owner/tiny/resolve/v2/") for _, path in hub.requests)
    for number, model in enumerate([("owner/lora",), (base, "--adapter", "owner/lora")]):
        output = tmp_path / f"output {number}"
        launch("convert", "--config", *model, "--to", "safetensors", "--output", output, **hub.settings)
        check_tensors(preflight_of(output), saved_as(base, merged, tmp_path / "merged"))
    save_adapter(hub.others["owner/lora"], tensors, base_model_name_or_path=str(base.folder))
    settings = hub.settings | {"HF_HUB_CACHE": tmp_path / "another cache"}
    assert "--config BASE --adapter owner/lora" in refusal("predict", "--config", "owner/lora", "a", **settings)
