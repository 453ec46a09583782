"""The shared fine-tunes, each against the numbers of the tool that made it."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import launcher
from launcher.sampling_params import SamplingParams
from tests.model_settings import FINE_TUNES, needs_shared
from tests.opening import assert_same_model, converted_here, opened
from tests.reference import numpy_model

CASES = [path.parent.name for path in sorted(FINE_TUNES.glob("*/expected.json"))]
PADDED = (
    "bnb-nf4-neo",
    "lora-gpt2-new-tokens",
    "prompt-tuning-gpt2",
    "ggml-gptj-q4_0-april-2023",
    "nanogpt-char-no-bias",
)
ON_A_DEVICE = ("tok-spiece", "prompt-tuning")  # each model takes seconds to compile
TOLERANCE = 1e-4  # the cases allow 1e-3, which the wrong GELU can pass
pytestmark = needs_shared


def case_of(name):
    """What to give as the config, and the prompts with their results."""
    expected = json.loads((FINE_TUNES / name / "expected.json").read_text("utf-8"))
    return FINE_TUNES / name / expected["config"], expected["cases"]


def check(model, cases):
    """Asserts that a model gives the cases' results, and returns its largest error."""
    prompts = [case.get("prompt", case["prompt_tokens"]) for case in cases]
    results = model.generate(prompts, max_new_tokens=16, temperature=0, logprobs=True, ignore_eos=True)
    worst = 0
    for case, result in zip(cases, results, strict=True):
        assert (result.prompt_tokens, result.tokens) == (case["prompt_tokens"], case["tokens"])
        worst = max(worst, np.abs(np.subtract(result.prompt_logprobs, case["prompt_logprobs"])).max())
        if "text" in case:  # which was decoded alone, and so may have lost the space after the prompt
            assert result.text in (case["text"], " " + case["text"])
    assert worst < TOLERANCE
    return worst


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("prompt-tuning")])
def test_the_weights_that_are_read_give_each_result(tmp_path, name):
    """By the NumPy model, which needs no compiling, on the converted weights."""
    config, cases = case_of(name)
    folder = converted_here(config, tmp_path / "output")
    values = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    tokenizer = opened(config).vocabulary.tokenizer
    for case in cases:
        tokens, start = case["prompt_tokens"] + case["tokens"], len(case["prompt_tokens"])
        logprobs = numpy_model.log_softmax(numpy_model.logits(values, tensors, tokens))[:-1]
        of_prompt = logprobs[range(start - 1), tokens[1:start]]
        np.testing.assert_allclose(of_prompt, case["prompt_logprobs"], atol=TOLERANCE, rtol=0)
        assert logprobs[start - 1 :].argmax(-1).tolist() == case["tokens"]
        if "text" in case:
            assert tokenizer.decode(case["tokens"], skip_special_tokens=False) == case["text"]


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(ON_A_DEVICE)])
def test_on_one_device(name):
    config, cases = case_of(name)
    check(launcher.load(config, devices="cpu:1"), cases)


@pytest.mark.parametrize("name", PADDED)
def test_on_a_padded_mesh(name):
    config, cases = case_of(name)
    check(launcher.load(config, devices="cpu:3", mesh="model:3"), cases)


@pytest.mark.parametrize("name", CASES)
def test_after_converting(tmp_path, name):
    config, cases = case_of(name)
    source = opened(config)
    output = opened(converted_here(config, tmp_path / "output"))
    assert_same_model(source, output)
    assert output.vocabulary.end_tokens == source.vocabulary.end_tokens
    assert output.vocabulary.real_size == source.vocabulary.real_size
    for case in cases:
        if "prompt" in case:
            assert output.input_processor(SamplingParams()).encode(case["prompt"]) == case["prompt_tokens"]
