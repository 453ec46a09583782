"""`launch score`, against the float64 model and transformers' recorded perplexity."""

import json
import math
import random

import numpy as np
import pytest
from typer.testing import CliRunner

import launcher
from launcher import InputError
from launcher.cli.app import app
from launcher.cli.documents import DocumentList
from launcher.mesh.shapes import WorkShape
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.purposes import ScoringPreflight
from tests.adapters import preflight_of, save_adapter
from tests.command import ROOT, refusal
from tests.reference.numpy_model import log_softmax
from tests.tiny import byte_tokenizer, make_tiny

TEXT = "".join(random.Random(0).choices(["the", " the", " inn", " a", "é", ".\n", " 猫"], k=130))


def score(config, *words):
    arguments = ["score", "--config", *map(str, (getattr(config, "folder", config), *words))]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report(config, *words):
    return json.loads(score(config, *words, "--format", "json"))


def expected_logprob(tiny, text, context, stride, before=()):
    """Each token is scored in the first window that holds it and the token before it."""
    ids = byte_tokenizer().encode(text).ids
    logprobs = {}
    for start in range(0, len(ids) - 1, stride):
        rows = log_softmax(tiny.logits([*before, *ids[start : start + context]]))[len(before) :]
        for place in range(start + 1, min(len(ids), start + max(context, stride + 1))):
            logprobs.setdefault(place, rows[place - start - 1, ids[place]])
    return sum(logprobs.values()), len(ids) - 1


@pytest.fixture
def book(tmp_path):
    (tmp_path / "book.txt").write_bytes(TEXT.encode())
    return tmp_path / "book.txt"


@pytest.mark.parametrize("stride", [None, 29, 96])
def test_each_file_and_the_total(tiny, book, tmp_path, stride):
    (tmp_path / "note.txt").write_text("the inn")
    result = report(tiny, book, tmp_path / "note.txt", *(["--stride", stride] if stride else []))
    expected = [expected_logprob(tiny, text, 96, stride or 48) for text in (TEXT, "the inn")]
    assert expected[0][1] > 2 * 96
    for own, (logprob, tokens) in zip(result["files"], expected, strict=True):
        assert (own["logprob"], own["tokens"]) == (pytest.approx(logprob, rel=1e-6), tokens)
    logprob, tokens = np.sum(expected, 0)
    assert result["tokens"] == tokens and "kl" not in result
    assert result["perplexity"] == pytest.approx(math.exp(-logprob / tokens), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(-logprob / math.log(2) / (len(TEXT.encode()) + 7), rel=1e-6)


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_a_soft_prompt_on_a_mesh(tiny, book, tmp_path, kernels):
    hidden = [17, 201, 5, 88]
    vectors = {"prompt_embeddings": tiny.tensors["transformer.wte.weight"][hidden]}
    settings = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4, "base_model_name_or_path": str(tiny.folder)}
    adapter = save_adapter(tmp_path / "soft", vectors, **settings)
    result = report(adapter, book, "--devices", "cpu:4", "--mesh", "data:2,model:2")
    assert result["logprob"] == pytest.approx(expected_logprob(tiny, TEXT, 92, 46, hidden)[0], rel=1e-6)


def test_what_a_precision_costs(tiny, model, book):
    book.write_bytes(TEXT[:60].encode())
    (exact,) = model.forward(TEXT[:60])
    (rounded,) = launcher.load(tiny, precision="int4").forward(TEXT[:60])
    first, second = (log_softmax(each.logits[:-1].astype(float)) for each in (exact, rounded))
    agreement = np.mean(first.argmax(1) == second.argmax(1))
    perplexities = [math.exp(-each[range(len(each)), exact.tokens[1:]].mean()) for each in (first, second)]
    assert agreement < 1
    for order, words in ((1, ["--against", "int4"]), (-1, ["--precision", "int4", "--against", "auto"])):
        result = report(tiny, book, *words)
        assert result["kl"] == pytest.approx((np.exp(first) * (first - second)).sum(1).mean(), rel=1e-4)
        assert result["top1_agreement"] == agreement
        assert [result["perplexity"], result["against_perplexity"]] == pytest.approx(perplexities[::order], rel=1e-5)
    heading, row = score(tiny, book, "--against", "int4").splitlines()
    assert heading.endswith("top-1 agreement") and row.endswith(f"{agreement:.2%}") and len(heading) == len(row)


def test_the_plan_counts_both_copies(tiny):
    both = ScoringPreflight(ModelOptions(str(tiny.folder)), RunOptions(), against="int8")
    alone = [preflight_of(tiny, precision) for precision in ("auto", "int8")]
    shape = WorkShape.holding(1, 96)
    total, *parts = (each.footprint(fetch=True).memory(shape, 1, "cpu", True, 0).total for each in (both, *alone))
    assert total == sum(parts)


def test_a_file_from_windows_reads_the_same(tiny, book):
    plain = report(tiny, book)
    book.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert report(tiny, book) == plain


def test_what_an_editor_hides_is_noted(model, book):
    for text, expected in (
        ("the inn\n", []),
        ("the\xa0inn\n\n", ["blank lines or spaces at its end", "no-break spaces"]),
    ):
        book.write_bytes(text.encode())
        (document,) = DocumentList([book], model.vocabulary).documents
        assert sorted(document.unseen) == expected


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b" \n", [], "book.txt is empty"),
        (b"a", [], "book.txt is too short"),
        (b"the inn \xe9", [], "book.txt is not UTF-8"),
        ("the inn".encode("utf-16-le"), [], "book.txt has zero bytes"),
        (b"the inn", ["absent.txt"], "cannot read the file 'absent.txt'"),
        (b"the inn", ["--stride", 0], "stride is 0"),
        (b"the inn", ["--stride", 97], "would skip tokens"),
        (b"the inn", ["--against", "int2"], "against is 'int2'"),
    ],
)
def test_mistakes_are_named(tiny, book, content, words, message):
    book.write_bytes(content)
    with pytest.raises(InputError, match=message):
        score(tiny, book, *words)


def test_files_are_checked_before_jax_starts(tiny):
    assert "standard input is empty" in refusal("score", "--config", tiny, "-")


def test_broken_weights_give_no_figure(tmp_path, book):
    tiny = make_tiny(tmp_path / "model", "gpt_neo")
    tiny.tensors["transformer.ln_f.bias"][0] = np.nan
    with pytest.raises(launcher.LaunchError, match="not finite"):
        score(tiny.save(), book)


@pytest.mark.hub
def test_gpt2s_perplexity_is_transformers(book):
    case = json.loads((ROOT / "tests/reference/gpt2_inspection.json").read_text("utf-8"))["perplexity"]
    book.write_text(case["text"])
    result = report("gpt2", book, "--context", case["context"])
    assert (result["tokens"], result["perplexity"]) == (case["tokens"], pytest.approx(case["value"], rel=1e-5))
