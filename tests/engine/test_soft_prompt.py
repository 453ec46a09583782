"""Prompt tuning. Its vectors are here some real tokens' embeddings, so those tokens before the prompt judge it."""

import numpy as np
import pytest

import launcher
from launcher import InputError
from tests.adapters import preflight_of, save_adapter
from tests.command import refusal
from tests.opening import converted
from tests.reference import numpy_model
from tests.serving import serving

HIDDEN = [17, 201, 5, 88, 140]
PROMPT = [3, 0, 250, 7]


def soft_prompt_in(folder, tiny, **config):
    vectors = {"prompt_embeddings": tiny.tensors["transformer.wte.weight"][HIDDEN]}
    settings = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 5, "base_model_name_or_path": str(tiny.folder)}
    return save_adapter(folder, vectors, **settings | config)


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    return launcher.load(soft_prompt_in(tmp_path_factory.mktemp("soft"), tiny))


def test_virtual_tokens_are_in_no_result_softmax_or_penalty(tiny, tuned):
    options = {"max_new_tokens": 40, "temperature": 0, "logprobs": True, "ignore_eos": True, "repetition_penalty": 0.5}
    (result,) = tuned.generate([PROMPT], **options)
    assert result.prompt_tokens == PROMPT
    real = PROMPT + result.tokens
    logits = tiny.logits(HIDDEN + real)[len(HIDDEN) : -1]
    expected = numpy_model.log_softmax(logits)[range(len(logits)), real[1:]]
    np.testing.assert_allclose(result.prompt_logprobs + result.logprobs, expected, atol=1e-4, rtol=0)
    for place in range(len(PROMPT), len(real)):
        row, seen = logits[place - 1], real[:place]
        row[seen] = np.where(row[seen] > 0, row[seen] / 0.5, row[seen] * 0.5)
        assert real[place] == row.argmax()
    (score,) = tuned.score([(PROMPT[:2], PROMPT[2:])])
    assert score.logprob == pytest.approx(expected[1:3].sum(), abs=1e-4)


def test_virtual_tokens_count_against_the_context(tuned):
    (result,) = tuned.generate([[1] * 89], ignore_eos=True)
    assert len(result.tokens) == 96 - 5 - 89
    with pytest.raises(InputError, match="room for 90"):
        tuned.generate([[1] * 91])
    (result,) = tuned.generate([list(range(200))], max_new_tokens=1, truncate=True)
    assert result.prompt_tokens == list(range(110, 200))


def test_the_server_shows_and_counts_only_real_tokens(tiny, tuned, tmp_path):
    (expected,) = tuned.generate(["the inn " * 9], max_new_tokens=2, temperature=0, logprobs=True)
    body = {"prompt": "the inn " * 9, "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 0}
    with serving(soft_prompt_in(tmp_path, tiny)) as server:
        _, answer = server.call("/v1/completions", body)
    (choice,) = answer["choices"]
    assert choice["text"] == body["prompt"] + expected.text
    assert answer["usage"]["prompt_tokens"] == len(expected.prompt_tokens)
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected.prompt_logprobs + expected.logprobs, abs=1e-4
    )


def test_a_soft_prompt_that_does_not_fit_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="num_virtual_tokens"):
        assert preflight_of(soft_prompt_in(tmp_path, tiny, num_virtual_tokens=4)).tensors
    with pytest.raises(InputError, match="no room beside the soft prompt"):
        launcher.load(soft_prompt_in(tmp_path, tiny), context=5)


def test_converting_keeps_it_as_an_adapter(tiny, tmp_path):
    adapter = soft_prompt_in(tmp_path / "adapter", tiny)
    for _ in range(2):
        output = converted(adapter, tmp_path / "out", "safetensors", "--overwrite")
    vectors = preflight_of(output).tensors["soft_prompt.weight"].read()
    np.testing.assert_array_equal(vectors.T, tiny.tensors["transformer.wte.weight"][HIDDEN])
    assert "soft prompt" in refusal("convert", "--config", adapter, "--to", "gguf", "--output", tmp_path / "a.gguf")
