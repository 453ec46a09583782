"""The benchmarks' entry point, and the arithmetic behind their tables. Nothing here is timed."""

import random
import re
import sys
from dataclasses import replace

import gguf
import pytest

from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.common.limits import prefill_flops
from benchmarks.common.random_models import shape_of
from benchmarks.peers import random_gguf
from benchmarks.peers.chart import tables_in
from benchmarks.peers.compare import field_for, takes_part
from benchmarks.peers.mixed import prompts_by_round
from benchmarks.peers.results import COLUMNS, Results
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


def test_the_table_compares_defaults_and_the_chart_reads_its_engines():
    rates = {
        "launch": 100,
        "launch, speculating": 200,
        "launch, int4": 150,
        "launch, int4, speculating": 240,
        "OpenVINO GenAI": 50,
        "llama.cpp": 80,
    }
    results = Results(field_for("gpt2", "int8", ["transformers", "openvino", "llama_cpp"], peers_speculate=False))
    for entrant in results.field:
        for work in (work for work in COLUMNS if takes_part(entrant, work)):
            results.add(entrant, work, work.counted_tokens / rates[entrant.label], [[entrant.is_ours]])
    table = results.table(prefill_limit=125)
    summary = [re.findall(r"[\d.]+[x%]", line) for line in table.splitlines() if "**" in line]
    assert summary == [
        ["2.50x", "1.25x", "1.25x"],  # not decode, where only we speculated
        ["1.25x"] * 4,
        ["1.20x", "1.20x", "1.50x", "1.50x"],
        ["80%"],
    ]
    ((title, rows),) = tables_in(f"### GPT-2\n\n{table}\n")
    assert title == "GPT-2"
    assert {row[0]: int(row[2]) for row in rows} == rates
    assert [row[-1] for row in rows] == ["3 of 3", "1 of 1", "", "", "0 of 3", "0 of 3"]


def test_prefill_counts_only_the_last_row_past_the_last_attention():
    spec = replace(shape_of("gpt-neo-125m", small=True), windows=(None, 2))
    rows_by_matrix = {"layers.0": 3, "layers.1.query": 3, "layers.1.key": 3, "layers.1.value": 3, "positions": 0}
    products = 2 * spec.width * ((1 + 2 + 3) + (1 + 2 + 2))
    for name, tensor in spec.tensors().items():
        if len(tensor.shape) == 2:
            rows = next((count for start, count in rows_by_matrix.items() if name.startswith(start)), 1)
            products += rows * tensor.shape[0] * tensor.shape[1]
    assert prefill_flops(spec, 3) == 2 * products


def test_mixed_rounds_share_their_longest_length_and_no_text():
    chance = random.Random(0)
    texts = [[number] * chance.randint(30, 120) for number in range(16 + 3 * 20)]
    rounds = prompts_by_round(texts, 20)
    assert list(map(len, rounds)) == [16, 20, 20, 20]
    assert len({max(map(len, own)) for own in rounds}) == 1
    assert [prompt[0] for own in rounds for prompt in own] == list(range(len(texts)))


@pytest.mark.parametrize(("name", "precision"), [("gpt-j-6b", "int4"), ("gpt-neo-2.7b", "int8")])
def test_random_gguf_files_hold_ordinary_weights(name, precision, tmp_path):
    spec = shape_of(name, small=True)
    random_gguf.write(spec, precision, tmp_path / "model.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    for tensor in tensors.values():
        assert gguf.dequantize(tensor.data, tensor.tensor_type).std() == pytest.approx(0.02, rel=0.3), tensor.name
    assert tensors["token_embd.weight"].tensor_type.name == "Q8_0"
    assert tensors["blk.1.ffn_up.weight"].tensor_type.name == {"int8": "Q8_0", "int4": "Q4_0"}[precision]
    looked_up = "position_embd.weight" if spec.tied_head else "token_embd.weight"
    read = sum(tensor.n_bytes for tensor in tensors.values() if tensor.name != looked_up)
    assert random_gguf.decode_bytes(spec, precision, 0) == read
