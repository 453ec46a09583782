"""The scripts, and the wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.command import ROOT, launch
from tests.terminal import on_terminal

# Stands in for Python: it records its arguments, and "makes" an environment by copying itself.
FAKE_PYTHON = """#!/bin/sh
echo "$*" >>"$CALLS"
case $* in
    *_base_executable*) echo "$0" ;;
    *"-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    *"pip install"*)
        printf '%s\\n' "Collecting jax>=0.10" "  Downloading jax.whl" "Installing collected packages: jax, numpy"
        [ -z "${PIP_ERROR:-}" ] || { echo "$PIP_ERROR" >&2; exit 1; } ;;
    *platform.machine*) echo "${MACHINE:-linux x86_64}" ;;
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

    def run(*words, **settings):
        (calls := tmp_path / "calls").write_text("")
        result = launch(
            "two words", *words, start=[tmp_path / "link"], cwd="/", CALLS=calls, PYTHON=tmp_path / "python", **settings
        )
        return result, [
            call.partition("--editable ")[2] for call in calls.read_text().splitlines() if "pip install" in call
        ]

    return root.resolve(), run


def test_the_script_installs_once_and_again_when_dependencies_change(checkout):
    root, run = checkout
    failed = run(status=1, PIP_ERROR="ERROR: no room")[0].stderr
    assert failed.index("ERROR: no room") < failed.index("error: pip could not install")
    result, installs = run()
    assert "unpacking 2 packages" in result.stderr
    assert "Downloading" not in failed + result.stderr
    assert result.stdout.splitlines() == ["/", "-P", "-m", "launcher", "two words"]
    assert installs == [str(root), f"{root}[cuda13]"]
    assert run()[1] == []
    (root / "setup.cfg").write_text("changed")
    quiet, again = run("--quiet")
    assert (quiet.stderr, again) == ("", installs)


def test_a_terminal_sees_each_package_being_fetched(checkout, tmp_path):
    root, _ = checkout
    with on_terminal(root / "scripts/install", CALLS=os.devnull, PYTHON=tmp_path / "python") as terminal:
        assert "fetching 1: jax\r" in terminal.until("installed")


def test_an_intel_mac_is_told_before_anything_is_made(checkout):
    root, run = checkout
    assert "Intel" in run(status=1, MACHINE="darwin x86_64")[0].stderr
    assert not (root / ".venv").exists()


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
    assert sorted(os.listdir(site / "launcher/server/page")) == sorted(os.listdir(ROOT / "launcher/server/page"))
    assert not (site / "benchmarks").exists()
