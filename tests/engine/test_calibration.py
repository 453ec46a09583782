"""Calibration through a whole load: what it measures, and what may not change its result."""

import contextlib
import gc
import json
from pathlib import Path

import jax
import numpy as np

import launcher
from launcher.engine import calibration, loading
from launcher.engine.speculative import Payoff
from launcher.engine.startup import start_model
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.stages import Preflight
from tests.tiny import make_tiny, random_prompts


def test_it_measures_the_models_own_text_and_shows_each_stage(tmp_path, monkeypatch):
    tiny = make_tiny(tmp_path, head_dim=16)
    folder = Path(tiny.save())
    texts = []
    stages = []
    alive = {}

    def noted_texts(*arguments):
        texts[:] = calibration.write_texts(*arguments)
        return texts

    monkeypatch.setattr(loading, "write_texts", noted_texts)

    @contextlib.contextmanager
    def progress(stage):
        shares = []
        alive[stage] = len(jax.live_arrays())
        yield shares.append
        stages.append((stage, shares))

    gc.collect()
    model = start_model(Preflight(ModelOptions(str(folder)), RunOptions(precision="int8")), progress=progress)
    shown = [(stage, shares) for stage, shares in stages if shares]
    assert [stage for stage, _ in shown] == ["loading", "writing text", "measuring inputs", "rounding"]
    assert all(shares == sorted(shares) and 0.9 < shares[-1] <= 1 for _, shares in shown)
    assert alive["rounding"] <= alive["loading"] < alive["writing text"]  # the rough model has gone

    assert len({tuple(text) for text in texts}) == len(texts) == 16
    tokens, positions = (np.float64(tiny.tensors[f"transformer.{name}.weight"]) for name in ("wte", "wpe"))
    embedded = (tokens[np.array(texts)] + positions[:64])[:, 1:]
    normed = (embedded - embedded.mean(2, keepdims=True)) / np.sqrt(embedded.var(2, keepdims=True) + 1e-5)
    scale, bias = (tiny.tensors[f"transformer.h.0.ln_1.{name}"] for name in ("weight", "bias"))
    measured = model.executor.weights.layers[0].attention.qkv_proj.input_mean
    np.testing.assert_allclose(measured, normed.mean((0, 1)) * scale + bias, atol=2e-3)

    # Neither the user's limits, nor replicas, nor the checkpoint's sampling options change a bit.
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "eos_token_id": 5}))
    other = launcher.load(folder, precision="int8", batch=2, context=32, devices="cpu:2", mesh="data:2")
    jax.tree.map(np.testing.assert_array_equal, model.executor.weights, other.executor.weights)


def test_a_draft_of_int4_changes_no_bit_of_int8(tmp_path, monkeypatch):
    model = launcher.load(make_tiny(tmp_path, head_dim=16).save(), precision="int8")
    monkeypatch.setattr(Payoff, "record", lambda *_: None)  # so that no timing rests the draft
    options = {"max_new_tokens": 60, "seed": 1, "ignore_eos": True, "logprobs": True}
    (prompt,) = random_prompts(0, [5])
    plain = model.generate([prompt], no_speculation=True, **options)
    model.proposer._may_draft = True
    assert model.generate([prompt], **options) == plain
    assert model.proposer._draft_model.layers[0].mlp.up_proj.storage.name == "int4"
    assert model.proposer.accepted > 20
