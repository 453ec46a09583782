"""Logits, hidden states, embeddings and the tokenizer, from Python."""

import json

import numpy as np
import pytest

import launcher
from launcher import InputError, LaunchError
from launcher.model.float64 import Float64Model
from tests.adapters import preflight_of, save_adapter
from tests.command import ROOT
from tests.reference.numpy_model import log_softmax
from tests.tiny import END, TOKENS, make_tiny, random_prompts

RECORDED = json.loads((ROOT / "tests/reference/gpt2_inspection.json").read_text("utf-8"))


def float64_model(config):
    preflight = preflight_of(config)
    return Float64Model(preflight.spec, {name: tensor.read() for name, tensor in preflight.tensors.items()})


@pytest.mark.parametrize(("family", "kernels"), [("gpt_neo", "numba"), ("gptj", "jax")], indirect=["kernels"])
def test_inputs_of_several_steps_on_a_mesh(tmp_path, kernels, family):
    tiny = make_tiny(tmp_path, family, context=400, window=40)
    model = launcher.load(tiny, devices="cpu:6", mesh="data:2,model:3")
    prompts = random_prompts(0, [1, 400, 70, 257, 2, 390, 300, 250])
    reference = float64_model(tiny)
    results = model.forward(prompts, hidden_states=True)
    for prompt, result, embedding in zip(prompts, results, model.embed(prompts), strict=True):
        states = reference.hidden_states(prompt)
        np.testing.assert_allclose(result.logits, tiny.logits(prompt), atol=1e-4, rtol=0)
        np.testing.assert_allclose(result.hidden_states, states, atol=1e-4, rtol=0)
        np.testing.assert_allclose(embedding, states[-1].mean(0), atol=1e-5, rtol=0)


def test_virtual_tokens_act_but_have_no_rows(tiny, tmp_path):
    hidden = [17, 201, 5, 88, 140]
    vectors = {"prompt_embeddings": tiny.tensors["transformer.wte.weight"][hidden]}
    settings = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 5, "base_model_name_or_path": str(tiny.folder)}
    adapter = save_adapter(tmp_path, vectors, **settings)
    model = launcher.load(adapter)
    (prompt,) = random_prompts(0, [91])
    logits = tiny.logits(hidden + prompt)[5:]
    states = float64_model(tiny).hidden_states(hidden + prompt)[:, 5:]
    (result,) = model.forward([prompt], hidden_states=True)
    np.testing.assert_allclose(result.logits, logits, atol=1e-4, rtol=0)
    np.testing.assert_allclose(result.hidden_states, states, atol=1e-4, rtol=0)
    np.testing.assert_allclose(model.embed([prompt])[0], states[-1].mean(0), atol=1e-5, rtol=0)
    np.testing.assert_allclose(float64_model(adapter).logprobs(prompt), log_softmax(logits), atol=1e-11, rtol=0)
    with pytest.raises(InputError, match=r"prompts\[0\].*room for 91"):
        model.embed([[*prompt, 0]])


def test_text_and_the_edges(tiny, model):
    (result,) = model.forward("the inn")
    assert result.tokens == model.tokenizer.encode("the inn") and result.hidden_states is None
    np.testing.assert_allclose(result.logits, tiny.logits(result.tokens), atol=1e-4, rtol=0)
    assert model.forward([]) == [] and model.embed([]).shape == (0, 48)
    (result,) = model.forward([list(range(200))], truncate=True)
    assert result.tokens == list(range(104, 200))
    with pytest.raises(InputError, match=r"prompts\[1\].*outside the model's vocabulary"):
        model.forward([[1], [TOKENS]])


def test_broken_weights_give_no_embedding(tmp_path):
    tiny = make_tiny(tmp_path, "gpt_neo")
    tiny.tensors["transformer.ln_f.bias"][0] = np.nan
    with pytest.raises(LaunchError, match="not finite"):
        launcher.load(tiny.save()).embed([[1, 2]])


def test_the_tokenizer(model):
    text = "the café 🦊<|endoftext|>"
    ids = model.tokenizer.encode(text)
    assert ids[0] == 257 and ids[-1] == END and model.tokenizer.encode("") == []
    assert model.tokenizer.decode(np.array(ids)) == text
    assert model.tokenizer.decode(ids, skip_special_tokens=True) == "the café 🦊"
    for wrong in ([-1], [TOKENS], [[1]], "the", [1.0]):
        with pytest.raises(InputError, match="token id"):
            model.tokenizer.decode(wrong)
    for wrong in (["the"], "\ud800"):
        with pytest.raises(InputError, match="text"):
            model.tokenizer.encode(wrong)


@pytest.mark.hub
def test_gpt2s_hidden_states_are_transformers():
    case = RECORDED["forward"]
    (result,) = launcher.load("gpt2").forward([case["tokens"]], hidden_states=True)
    sampled = result.hidden_states[..., :: case["feature_step"]]
    np.testing.assert_allclose(sampled, case["hidden_states"], atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(result.hidden_states, axis=-1), case["norms"], atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(result.logits[:, :: case["logit_step"]], case["logits"], atol=1e-4, rtol=1e-5)
