"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api

from launcher.checkpoints import hub_repository
from launcher.checkpoints.identity import files_digest
from launcher.errors import InputError, LaunchError
from launcher.preflight import float16_branch
from tests.adapters import PREFIX, check_tensors, preflight_of, random_lora, save_adapter, saved_as
from tests.command import launch, refusal
from tests.ggml_files import save_ggml
from tests.gpt_neox_files import save_native
from tests.opening import GPT2_YAML, assert_same_model, converted_here, opened, shard
from tests.tiny import make_tiny
from tests.torch_files import save_torch

COMMIT = "c0ffee00" * 5


def path_in(request):
    """The path in its repository of a file that is asked for."""
    return unquote(request.split("/", 5)[5])


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        content = None
        for repository, folder in {self.server.repository: self.server.folder, **self.server.others}.items():
            files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
            if self.path.startswith(f"/api/models/{repository}"):
                content = json.dumps({"id": repository, "siblings": [{"rfilename": name} for name in files]}).encode()
            elif self.path.startswith(f"/{repository}/resolve/") and (file := files.get(path_in(self.path))):
                content = file.read_bytes()
        status, headers = self.server.refuses(self.path) or (404 if content is None else 200, {})
        content = content if status == 200 else b""
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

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
        server.refuses = lambda _path: None  # or a status and headers
        server.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": tmp_path / "cache",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub_here(hub, tmp_path, monkeypatch):
    """The stand-in as this process's hub. The client reads its settings only when it is imported."""
    endpoint = hub.settings["HF_ENDPOINT"]
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("LAUNCH_CACHE_DIR", str(tmp_path / "listings"))
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's retries
    return hub


@pytest.fixture
def notices(monkeypatch):
    found = []
    for module in (hub_repository, float16_branch):
        monkeypatch.setattr(module.log, "warning", lambda text, *values: found.append(text % values))
    return found


def downloaded(hub):
    return {path_in(path) for method, path in hub.requests if method == "GET" and "/resolve/" in path}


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
    (hub.folder / "generation_config.json").write_text('{"penalty_alpha": 0.6}')
    settings = hub.settings | {"LAUNCH_CACHE_DIR": hub.folder.with_name("no listing")}
    assert "penalty_alpha is 0.6" in refusal("predict", "--config", "owner/tiny", "a", **settings)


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


@pytest.mark.parametrize(
    ("where", "status", "headers", "words", "exit_status"),
    [
        ("/resolve/", 401, {"X-Error-Code": "GatedRepo"}, "is gated. Accept its terms at http.*/owner/tiny", 2),
        ("/resolve/", 403, {"X-Error-Code": "GatedRepo"}, "is gated", 2),
        ("/", 404, {"X-Error-Code": "RevisionNotFound"}, "has no branch, tag or commit 'v9'", 2),
        ("/", 401, {"X-Error-Code": "RepoNotFound"}, "neither a path here nor a model", 2),
        ("/", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "rejects your token", 2),
        ("/", 403, {"X-Error-Message": "Access to this resource is disabled."}, "has disabled", 2),
        ("/resolve/", 403, {"X-Error-Message": "Wrong scope"}, "forbids reading owner/tiny: 'Wrong scope'", 2),
        ("model-1", 404, {"X-Error-Code": "EntryNotFound"}, "lacks a file that it needs: model-1.safetensors", 2),
        ("/api/", 429, {}, "limits how often", 1),
        ("/resolve/", 429, {}, "limits how often", 1),
        ("/resolve/", 503, {}, "answers 503", 1),
    ],
)
def test_each_refusal_has_its_own_message(hub_here, where, status, headers, words, exit_status):
    hub_here.refuses = lambda path: (status, headers) if where in path else None
    with pytest.raises(LaunchError, match=words) as caught:
        opened("owner/tiny", revision="v9")
    assert caught.value.exit_status == exit_status


def test_offline_by_choice_and_by_accident(hub_here, monkeypatch):
    hub_here.shutdown()
    hub_here.server_close()
    with pytest.raises(LaunchError, match=r"the hub at http.* cannot be reached .*refused"):
        opened("owner/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LaunchError, match="HF_HUB_OFFLINE is set"):
        opened("owner/tiny")


@pytest.mark.parametrize("status", [401, 403, 404, 429])
def test_a_cached_model_whose_listing_is_refused_says_so(hub_here, tmp_path, notices, status):
    opened("owner/tiny")
    shutil.rmtree(tmp_path / "listings")
    hub_here.refuses = lambda _: (status, {})
    assert_same_model(opened("owner/tiny"), opened(hub_here.folder))
    assert f"({status}), so only the cached files" in notices[0]


def test_an_edit_in_the_hubs_cache_changes_the_weights_identity(hub_here):
    first = opened("owner/tiny")
    before = first.weights_identity()
    assert before is not None and opened("owner/tiny").weights_identity() == before
    file = first.tensors["embedding.weight"].file.resolve()
    file.chmod(0o600)
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert opened("owner/tiny").weights_identity() != before


def test_models_in_subfolders(hub_here):
    first = make_tiny(hub_here.folder / "runs/small", seed=1)
    step = make_tiny(hub_here.folder / "checkpoint-500", seed=2, tokenizer=False)
    models = [opened("owner/tiny/runs/small"), opened("owner/tiny/checkpoint-500/model.safetensors")]
    for ours, local in zip(models, (first, step), strict=True):
        assert_same_model(ours, opened(local))
        assert ours.saved_tokenizer  # a step has its run's
    assert files_digest(models[0].source) != files_digest(models[1].source)
    assert not any(name.startswith("model-") for name in downloaded(hub_here))
    assert_same_model(opened("owner/tiny/runs/small/config.json"), opened(first))
    hub_here.requests.clear()
    assert str(opened("owner/tiny/runs/small").source) == "owner/tiny/runs/small/model.safetensors"
    assert hub_here.requests == []
    for mistake in ("runs", "runs/smal", "runs/small/a.gguf"):
        with pytest.raises(InputError, match=r"Name one of these in its place: .*owner/tiny/runs/small"):
            opened(f"owner/tiny/{mistake}")


def test_single_files_by_hub_id(hub_here, tmp_path):
    tiny = make_tiny(tmp_path / "source")
    hub_here.others["owner/files"] = folder = tmp_path / "files"
    (folder / "run").mkdir(parents=True)
    converted_here(tiny, folder / "a.gguf", "gguf")
    assert_same_model(opened("owner/files"), opened(tiny))  # the only one
    hub_here.requests.clear()
    opened("owner/files")
    assert hub_here.requests == []

    shutil.rmtree(tmp_path / "cache")
    shutil.rmtree(tmp_path / "listings")
    save_ggml(tiny, folder / "b.bin")
    save_torch({"state_dict": tiny.tensors}, folder / "run/epoch=1.ckpt")
    with pytest.raises(InputError, match=r"owner/files/a.gguf, owner/files/b.bin, owner/files/run/epoch=1.ckpt"):
        opened("owner/files")
    assert_same_model(opened("owner/files/b.bin"), opened(tiny))
    assert_same_model(opened(tiny, checkpoint="owner/files/run/epoch=1.ckpt"), opened(tiny))
    assert downloaded(hub_here) == {"b.bin", "run/epoch=1.ckpt"}


@pytest.mark.parametrize("pipeline", [True, False])
def test_a_native_gpt_neox_step_by_hub_id(hub_here, tmp_path, pipeline):
    tiny = make_tiny(tmp_path / "source", "gpt_neox")
    step = save_native(tiny, tmp_path / "run", pipeline=pipeline)
    hub_here.others["owner/neox"] = step.parent
    ours = opened("owner/neox/global_step10")
    assert_same_model(ours, opened(step))
    assert ours.saved_tokenizer
    assert not any("optim" in name for name in downloaded(hub_here))


@pytest.mark.parametrize(("precision", "is_taken"), [("float16", True), ("auto", False), ("bfloat16", False)])
def test_a_float16_branch_is_taken_only_at_that_precision(hub_here, tmp_path, notices, precision, is_taken):
    config = tmp_path / "a.yaml"
    config.write_text(f"{GPT2_YAML}checkpoint: owner/tiny\nfloat16_revision: float16")
    preflight = preflight_of(config, precision)
    assert preflight.tensors
    assert preflight.source.checkpoint.folder.repository.revision == ("float16" if is_taken else None)
    assert ["revision='main' keeps them in float32" in notice for notice in notices] == [True] * is_taken


def test_weights_that_are_here_are_used_before_a_float16_branch(hub_here, tmp_path, notices):
    config = tmp_path / "a.yaml"
    config.write_text(f"{GPT2_YAML}checkpoint: owner/tiny\nfloat16_revision: float16")
    for precision in ("auto", "float16"):
        assert preflight_of(config, precision).tensors
    assert notices == []
    assert not any("float16" in path for _, path in hub_here.requests)
