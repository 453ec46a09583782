"""Paths as people have them, and runs that are killed as they write."""

import json
import sys

import pytest

from tests.command import launch, launch_here
from tests.originals import save_as_gpt_neo
from tests.tiny import make_tiny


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
    assert typed.stdout == launch_here("predict", "--config", tiny, "in the", *options).stdout
