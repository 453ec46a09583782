"""The wrapper around the original tools, and the stand-in for gpt-neo's main.py."""

import subprocess
import sys
from functools import partial

from tests.command import ROOT, launch
from tests.originals import save_as_gpt_neo


def test_the_wrapper_runs_a_command_on_the_rewritten_config(tiny, tmp_path):
    (stand_in := tmp_path / "launch").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m launcher "$@"\n')
    stand_in.chmod(0o755)
    show = "import json, sys; print(json.load(open(sys.argv[1][8:]))['mesh_shape'], sys.argv[2:]); sys.exit(7)"
    own = (sys.executable, "-c", show, "--model={config}", "{gpu_ids}", "$(a b)")
    options = (save_as_gpt_neo(tiny, tmp_path / "run"), "--devices", "t4:2", "--mesh", "model:2")
    wrapped = partial(launch, *options, "--", *own, start=[ROOT / "scripts/with-mesh"], cwd=tmp_path, LAUNCH=stand_in)

    stale = wrapped(status=2)
    assert stale.stdout == "" and "random weights" in stale.stderr
    subprocess.run(["sh", "-c", stale.stderr.splitlines()[-1]], check=True)
    assert wrapped(status=7).stdout == "x:1,y:2 ['device:GPU:0', 'device:GPU:1', '$(a b)']\n"

    (tmp_path / "configs/dataset_configs").mkdir(parents=True)  # as in gpt-neo's own folder
    (tmp_path / "run/model.ckpt-1000.index").unlink()
    (tmp_path / "run/model.ckpt-1000.data-00000-of-00001").unlink()
    doomed = wrapped(status=2)
    assert doomed.stdout == "" and all(words in doomed.stderr for words in ("holds no checkpoint", "mine.json"))


def test_the_stand_in_takes_the_originals_command_line(tiny, tmp_path):
    config = save_as_gpt_neo(tiny, tmp_path / "run", predict_batch_size=2, predict_max_steps=5)
    (config.parent / "tokenizer.json").write_bytes((tiny.folder / "tokenizer.json").read_bytes())
    (tmp_path / "f.txt").write_text("in the\n")
    flags = ("--predict", "--prompt", "f.txt", "--gpu_ids", "device:GPU:0", "--model", config)
    start, output = [sys.executable, "-m", "launcher.cli.gpt_neo_main"], tmp_path / "predictions_nosacred_1000.txt"
    assert "no GPU" in launch(*flags, start=start, cwd=tmp_path).stderr
    first = output.read_bytes()
    launch(*flags, "--entmax_sampling", start=start, cwd=tmp_path)
    assert (tmp_path / f"{output.name}.~1~").read_bytes() == first
    for content in (first, output.read_bytes()):
        *samples, rest = content.decode().split(f"\n{'=' * 80}\n")
        assert (len(samples), rest) == (2, "")
        assert all(text.startswith(f"{'=' * 40} SAMPLE {n} {'=' * 40}\nin the\n") for n, text in enumerate(samples))
