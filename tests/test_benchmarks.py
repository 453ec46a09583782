"""The benchmarks' entry point. Nothing here is timed."""

import re
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS, main
from tests.command import ROOT, launch

START = [sys.executable, "-m", "benchmarks"]
CHILD_PROCESSES = {"peers.engines", "peers.harness", "gpu.ours", "gpu.theirs"}  # which a benchmark starts


def test_every_program_is_listed_and_documented():
    files = (ROOT / "benchmarks").glob("[a-z]*/*.py")
    programs = {f"{path.parent.name}.{path.stem}" for path in files if "\ndef main(" in path.read_text("utf-8")}
    assert programs - CHILD_PROCESSES == {module for module, _ in BENCHMARKS.values()}
    manual = (ROOT / "docs/performance.md").read_text("utf-8")
    assert set(re.findall(r"-m benchmarks ([a-z-]+)", manual)) == set(BENCHMARKS)


def test_listing_needs_only_the_standard_library():
    listing = launch(start=[sys.executable, "-S", "-m", "benchmarks"]).stdout
    assert re.findall(r"^  (\S+) +\w", listing, re.MULTILINE) == list(BENCHMARKS)
    assert "there is no benchmark 'absent'" in launch("absent", start=START, status=2).stderr


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_imports_and_has_help(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert capsys.readouterr().out.startswith(f"usage: python -m benchmarks {name} ")
