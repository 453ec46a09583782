"""The scripts, and the wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.command import ROOT, launch

# Stands in for Python: it records its arguments, and "makes" an environment by copying itself.
FAKE_PYTHON = """#!/bin/sh
echo "$*" >>"$CALLS"
case $* in
    *_base_executable*) echo "$0" ;;
    *"-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    *"pip install"*) echo noise; exit "${PIP_STATUS:-0}" ;;
    *jax_extra*) echo cuda13 ;;
    *"-m launcher"*) printf '%s\\n' "$PWD" "$@" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(ROOT / "scripts", root / "scripts")
    for name in ("setup.cfg", "pyproject.toml"):
        shutil.copy(ROOT / name, root)
    (tmp_path / "python").write_text(FAKE_PYTHON)
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "link").symlink_to("a checkout/scripts/launch")

    def run(**settings):
        (calls := tmp_path / "calls").write_text("")
        result = launch(
            "two words", start=[tmp_path / "link"], cwd="/", CALLS=calls, PYTHON=tmp_path / "python", **settings
        )
        return result, [
            call.partition("--editable ")[2] for call in calls.read_text().splitlines() if "pip install" in call
        ]

    return root.resolve(), run


def test_the_script_installs_once_and_again_when_dependencies_change(checkout):
    root, run = checkout
    assert "pip could not install" in run(status=1, PIP_STATUS=1)[0].stderr
    result, installs = run()
    assert result.stdout.splitlines() == ["/", "-P", "-m", "launcher", "two words"]
    assert installs == [str(root), f"{root}[cuda13]"]
    assert run()[1] == []
    (root / "setup.cfg").write_text("changed")
    assert run()[1] == installs


def test_the_script_leaves_a_folder_that_it_did_not_make(checkout):
    root, run = checkout
    (root / ".venv").mkdir()
    (root / ".venv/notes").touch()
    assert "Move or delete it" in run(status=1)[0].stderr
    assert (root / ".venv/notes").exists()


def test_a_wheel_predicts_from_outside_the_checkout(tiny, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert sorted(os.listdir(site / "launcher/config/bundled")) == sorted(os.listdir(ROOT / "configs"))
    script = f"import launcher; assert launcher.__file__.startswith({str(site)!r}); import launcher.__main__"
    result = launch("predict", "--config", tiny, "a", start=[sys.executable, "-c", script], cwd="/", PYTHONPATH=site)
    assert "tokens/s" in result.stderr
    assert sorted(os.listdir(site / "launcher/server/page")) == ["index.html", "page.css", "page.js"]
    assert not (site / "benchmarks").exists()
