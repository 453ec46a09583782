"""The engine against independent sources: a float64 model, the original tools' outputs, and transformers'."""

import json
import os

import numpy as np
import pytest

import launcher
from launcher.mesh.shapes import WorkShape
from tests.command import ROOT, SHARED
from tests.lambada import as_pair
from tests.reference.numpy_model import log_softmax
from tests.tiny import DTYPES, FAMILIES, make_tiny, random_prompts

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
RECORDED = json.loads((ROOT / "tests/reference/transformers.json").read_text("utf-8"))["cases"]


@pytest.mark.parametrize(("family", "dtype"), list(zip(FAMILIES, DTYPES, strict=True)))
def test_cached_chunked_and_batched_equals_one_full_pass(tmp_path, kernels, family, dtype):
    tiny = make_tiny(tmp_path, family, dtype=dtype, context=700, window=40)
    prompts = random_prompts(1, [1, 650, 2, 256, 257, 31, 300])
    for completion in launcher.load(tiny, batch=3).generate(prompts, max_new_tokens=45, **GREEDY):
        assert len(completion.tokens) == 45
        tiny.check(completion)


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
@pytest.mark.parametrize(("family", "precision"), [("gpt_neo", "bfloat16"), ("gptj", "float16")])
def test_16_bit_arithmetic_is_nearer_to_float32_than_transformers_is(tmp_path, kernels, family, precision):
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    tiny = make_tiny(tmp_path, family, context=2048, window=256)
    model = launcher.load(tiny, precision=precision)
    (made,) = model.generate(random_prompts(0, [2000]), max_new_tokens=48, **GREEDY)
    tokens = made.prompt_tokens + made.tokens
    with torch.inference_mode():
        narrow = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder, dtype=getattr(torch, precision))
        logits = narrow(torch.tensor([tokens])).logits[0].double().numpy()
    exact, theirs = (log_softmax(each)[range(2047), tokens[1:]] for each in (tiny.logits(tokens), logits))
    assert np.abs(made.prompt_logprobs + made.logprobs - exact).mean() < np.abs(theirs - exact).mean()
    cache = model.executor.empty_cache(WorkShape.holding(1, 128))
    assert cache[0].keys.dtype.name == precision


@pytest.mark.parametrize("activation", ["gelu", "relu", "silu"])
def test_other_activations(tmp_path, activation):
    tiny = make_tiny(tmp_path, activation_function=activation, n_inner=77)
    tiny.check(launcher.load(tiny).generate([[5, 0, 9]], max_new_tokens=4, **GREEDY)[0])


@pytest.mark.parametrize(
    ("family", "mesh", "kernels"),
    [
        ("gpt2", "data:2,model:3", "numba"),
        ("gpt_neo", "model:8", "numba"),
        pytest.param("gptj", "data:2,model:2", "numba", marks=pytest.mark.bounds),
        ("gpt_neo", "data:3", "numba"),
        ("gpt_neo", "data:2,model:3", "jax"),
        ("gptj", "model:4", "jax"),
        pytest.param("gpt2", "model:2", "jax", marks=pytest.mark.bounds),
        ("gpt_neox", "model:3", "jax"),
    ],
    indirect=["kernels"],
)
def test_any_mesh_gives_the_same_numbers(tmp_path, kernels, family, mesh):
    tiny = make_tiny(tmp_path, family, heads=5, head_dim=8)
    model = launcher.load(tiny, devices="cpu:8", mesh=mesh, batch=4)
    for completion in model.generate(random_prompts(2, [3, 40, 1, 17, 9, 22, 5]), max_new_tokens=9, **GREEDY):
        tiny.check(completion)


# On a mesh, one of each way in which a slice is read.
SLICED = "gpt2-h5-2024 gpt2-torch-legacy gptj-mtj-slim neo-flax-msgpack neo-mtf-rotary-untied neo-mtf-rezero-macaron"
ORIGINALS = [
    pytest.param(folder, mesh, count, id=f"{folder.name}-{mesh}")
    for folder in sorted(SHARED.glob("checkpoints/*"))
    for mesh, count in [("model:1", 16), *[("data:2,model:3", 1)] * (folder.name in SLICED.split())]
]


@pytest.mark.parametrize(("folder", "mesh", "count"), ORIGINALS)
def test_checkpoints_of_the_original_tools(folder, mesh, count):
    if folder.name == "gptj-mtj-t5-desync":
        with pytest.raises(launcher.InputError, match="t5"):
            launcher.load(folder)
        return
    cases = json.loads((folder / "expected.json").read_text())["cases"]
    model = launcher.load(folder, devices="cpu:6", mesh=mesh)
    completions = model.generate([case["prompt_tokens"] for case in cases], max_new_tokens=count, **GREEDY)
    for case, completion in zip(cases, completions, strict=True):
        assert completion.tokens == case["tokens"][:count]
        np.testing.assert_allclose(completion.prompt_logprobs, case["prompt_logprobs"], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("folder", "mesh"),
    [
        pytest.param(folder, mesh, id=f"{folder.name}-{mesh}")
        for folder in sorted(SHARED.glob("descendants/*"))
        for mesh in ["model:1", *["model:3"] * ("hf" not in folder.name)]
    ],
)
def test_descendants_as_their_own_tools_ran_them(folder, mesh):
    expected = json.loads((folder / "expected.json").read_text())
    cases = expected["cases"]
    model = launcher.load(folder / expected["config"], devices="cpu:3", mesh=mesh)
    completions = model.generate([case["prompt_tokens"] for case in cases], max_new_tokens=16, **GREEDY)
    for case, completion in zip(cases, completions, strict=True):
        assert completion.tokens == case["tokens"]
        np.testing.assert_allclose(completion.prompt_logprobs, case["prompt_logprobs"], atol=5e-5, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize("name", RECORDED)
def test_real_models_give_transformers_numbers(name, request):
    if name == "gpt-neo-125m":  # one model has the machine code of a user's run, which takes long to compile
        request.getfixturevalue("optimized")
    try:
        model = launcher.load(name)
    except launcher.LaunchError as error:
        if os.environ.get("CI") or "cannot fetch" not in str(error):
            raise
        pytest.skip("the hub cannot be reached")
    cases = RECORDED[name]
    tolerance = 0.02 if name == "pythia-70m" else 1e-3  # its logits lie near 1,080, where float32 is coarse
    completions = model.generate([case["prompt"] for case in cases], max_new_tokens=24, **GREEDY)
    for case, completion in zip(cases, completions, strict=True):
        assert completion.prompt_tokens == case["prompt_tokens"]
        assert (completion.tokens, completion.text) == (case["tokens"], case["text"])
        np.testing.assert_allclose(
            completion.prompt_logprobs + completion.logprobs, case["logprobs"], atol=tolerance, rtol=0
        )
    assert model.generate(cases[2]["prompt"], max_new_tokens=24, **GREEDY) == completions[2:3]
    assert model.weight_bytes == pytest.approx(
        {"gpt-neo-125m": 250e6, "gpt2": 497e6, "pythia-70m": 141e6}[name], rel=0.01
    )


@pytest.mark.hub
@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not here")
@pytest.mark.usefixtures("optimized")
def test_a_slice_of_lambada_scores_as_in_the_harness():
    recorded = json.loads((ROOT / "tests/reference/lambada.json").read_text())["scores"]
    lines = (SHARED / "data/lambada_test.jsonl").read_text("utf-8").split("\n")[: len(recorded)]
    scores = launcher.load("gpt-neo-125m").score(as_pair(json.loads(line)["text"]) for line in lines)
    assert [[pytest.approx(score.logprob, abs=5e-4), score.greedy] for score in scores] == recorded
