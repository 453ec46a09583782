"""Batching, compiled shapes, placement and the Python interface."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import launcher
from launcher.loader.precision import as_exact_type, exact_types
from launcher.mesh.shapes import Work, WorkShape
from launcher.sampling_params import SamplingParams
from tests.reference import numpy_model
from tests.reference.numpy_model import log_softmax
from tests.tiny import DTYPES, TOKENS, make_tiny, random_prompts


@pytest.mark.parametrize("family", ["gpt_neo", "gptj"])
@pytest.mark.usefixtures("optimized")
def test_a_result_does_not_depend_on_its_batch_in_any_bit(tmp_path, family):
    model = launcher.load(make_tiny(tmp_path, family, context=512, window=40), batch=5)
    prompts = random_prompts(3, [1, 400, 7, 250, 13, 64, 2, 90, 255, 30])
    options = {"max_new_tokens": 20, "seed": 1, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.2, "logprobs": True}
    together = model.generate(prompts, stop=list("aeiou0123456789"), **options)
    assert len({len(completion.tokens) for completion in together}) > 2  # so rows were refilled at different times
    assert together == [model.generate([prompt], stop=list("aeiou0123456789"), **options)[0] for prompt in prompts]
    assert together == model.generate(prompts[::-1], stop=list("aeiou0123456789"), **options)[::-1]


def test_new_lengths_within_a_step_of_the_ladder_compile_nothing(model):
    model.generate(random_prompts(0, [5, 6]), max_new_tokens=3, temperature=0.5)
    known = set(model.executor.programs.compiled)
    model.generate(random_prompts(1, [70, 1, 33, 9]), max_new_tokens=11, temperature=1.3)
    assert set(model.executor.programs.compiled) == known


def test_the_cache_is_sized_to_the_work_and_to_the_window(tmp_path):
    model = launcher.load(make_tiny(tmp_path, "gpt_neo", context=2048, window=256))
    assert model.plan.shape_for(Work(1, 40)) == WorkShape(max_seqs=1, capacity=128, pages=2)
    assert model.plan.shape_for(Work(10**6, 2048)) == WorkShape(max_seqs=16, capacity=2048, pages=512)
    everything, window = model.executor.empty_cache(WorkShape.holding(1, 2048))
    assert everything.keys.size == 2048 * 48
    assert window.keys.size == (6 + 4) * 64 * 48  # the pages that its window can touch, and those of one step


def test_weights_and_cache_are_split_over_the_mesh(tmp_path, kernels):
    tiny = make_tiny(tmp_path, heads=4, head_dim=64, vocab=512)
    whole, split = launcher.load(tiny), launcher.load(tiny, devices="cpu:8", mesh="data:2,model:4")

    def bytes_on_first_device(tree):
        return sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))

    weights = [bytes_on_first_device(model.executor.weights) for model in (whole, split)]
    assert weights[1] == pytest.approx(split.plan.demand.footprint.weights(4), rel=0.05)
    assert weights[1] < 0.3 * weights[0]
    cache = split.executor.empty_cache(WorkShape.holding(2, 128))
    assert 8 * bytes_on_first_device(cache) == sum(array.nbytes for array in jax.tree.leaves(cache))


@pytest.mark.parametrize("exact", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_take_the_narrowest_exact_type(exact, transposed):
    values = np.random.default_rng(0).normal(size=(1100, 1000)).astype(DTYPES[exact]).astype(np.float32)
    values = values.T if transposed else values
    assert exact_types([values]) == {exact} - {"float32"}
    np.testing.assert_array_equal(as_exact_type(values, exact).astype(np.float32), values)
    values[-1, -1] = 1 + 2**-20  # one weight at the very end needs all its bits
    assert exact_types([values]) == set()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_narrow_precision_is_the_model_with_rounded_weights(tmp_path, precision):
    tiny = make_tiny(tmp_path, "gpt_neo")
    model = launcher.load(tiny, precision=precision)
    tiny.tensors |= {name: matrix.astype(precision) for name, matrix in tiny.tensors.items() if matrix.ndim == 2}
    tiny.logits = lambda tokens: numpy_model.logits(tiny.config, tiny.tensors, tokens, int16_cache=True)
    tiny.check(model.generate([[4, 0, 99]], max_new_tokens=12, temperature=0, logprobs=True, ignore_eos=True)[0])


@pytest.mark.parametrize(
    ("family", "mesh", "precision", "bits"), [("gpt2", "model:1", "int8", 8), ("gptj", "model:3", "int4", 4)]
)
def test_integer_precisions_stay_near_the_model(tmp_path, kernels, family, mesh, precision, bits):
    tiny, (prompt,) = make_tiny(tmp_path, family, head_dim=16), random_prompts(0, [90])
    if family == "gpt2":  # as in the real one, a feature that all tokens share meets a huge activation
        tiny.tensors["transformer.wte.weight"][:, 5], tiny.tensors["transformer.ln_f.bias"][5] = -0.3, 200
    model = launcher.load(tiny.save(), precision=precision, devices="cpu:3", mesh=mesh)
    expected = log_softmax(tiny.logits(prompt))[range(89), prompt[1:]]
    errors = np.abs(model.generate([prompt], max_new_tokens=0, logprobs=True)[0].prompt_logprobs - expected)
    assert 0.5 < errors.mean() * 2**bits < 10  # in steps of the integers; rounding the table as it is gives over 100
    assert model.weight_bytes < 0.35 * sum(tensor.nbytes for tensor in tiny.tensors.values())


@pytest.mark.parametrize("name", ["transformer.h.0.mlp.c_fc.weight", "transformer.wte.weight"])
def test_quantising_does_not_hide_a_broken_weight(tmp_path, kernels, name):
    tiny = make_tiny(tmp_path)
    tiny.tensors[name][3, 7] = np.nan
    with pytest.raises(launcher.LaunchError, match="not finite"):
        launcher.load(tiny.save(), precision="int8").generate("text")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 0.5}, {"max_new_tokens": 0, "logprobs": True}])
def test_non_finite_logits_stop_the_run(tmp_path, kernels, value, options):
    tiny = make_tiny(tmp_path)
    tiny.tensors["transformer.h.0.attn.c_attn.weight"][3, 50] = value  # a key's weight: it must survive the softmax
    with pytest.raises(launcher.LaunchError, match="not finite"):
        launcher.load(tiny.save()).generate("text", **options)


def test_the_default_length_stops_at_the_context(model):
    (completion,) = model.generate([[1] * 90], ignore_eos=True)
    assert (len(completion.tokens), completion.finish_reason) == (6, "length")


def test_a_prompt_that_fills_the_context_can_be_scored(tiny, model):
    tiny.check(model.generate(random_prompts(4, [96]), max_new_tokens=0, logprobs=True)[0])


@pytest.mark.parametrize(("kernels", "mesh"), [("jax", "data:1"), ("numba", "data:2,model:2")], indirect=["kernels"])
def test_score_sums_the_continuation_alone(tiny, kernels, mesh):
    model, prompts = launcher.load(tiny, devices="cpu:4", mesh=mesh), random_prompts(6, [96, 2, 40, 5, 70] * 8)
    pairs = [
        (tokens[: 1 + index % len(tokens)], tokens[1 + index % len(tokens) :]) for index, tokens in enumerate(prompts)
    ]
    pairs.append(([3], model.generate([[3]], max_new_tokens=5, temperature=0, ignore_eos=True)[0].tokens))
    scores = model.score(pairs)
    for (context, continuation), score in zip(pairs, scores, strict=True):
        logprobs = log_softmax(tiny.logits(context + continuation))[len(context) - 1 : -1]
        assert score.logprob == pytest.approx(logprobs[range(len(continuation)), continuation].sum(), abs=1e-3)
        assert score.greedy == (logprobs.argmax(1).tolist() == continuation)
    assert scores[-1].greedy


def test_score_takes_text_and_refuses_what_does_not_fit(model):
    encode = model.vocabulary.tokenizer.encode
    assert model.score([("in a", " thin"), ("", "a")]) == model.score(
        [(encode("in a").ids, encode(" thin").ids), (model.vocabulary.end_tokens[:1], encode("a").ids)]
    )
    assert model.score([([1] * 200, [2, 3])], truncate=True) == model.score([([1] * 94, [2, 3])])
    assert model.score([]) == []
    for pairs, message in [(["ab"], "not a pair"), ([([1] * 95, [2, 3])], "truncate"), ([([1], [2] * 96)], "in parts")]:
        with pytest.raises(launcher.InputError, match=message):
            model.score(pairs)


@pytest.mark.parametrize(("kernels", "mesh"), [("jax", "data:1"), ("numba", "data:2")], indirect=["kernels"])
def test_a_cached_prefix_is_reused_and_changes_nothing(tmp_path, kernels, mesh):
    tiny = make_tiny(tmp_path, "gpt_neo", context=1024, window=40)
    model, random = launcher.load(tiny, devices="cpu:2", mesh=mesh), np.random.default_rng(0)
    processor = model.input_processor(SamplingParams(max_new_tokens=3, temperature=0, ignore_eos=True, logprobs=True))
    (text,), reused = random_prompts(0, [900]), []
    # Longer, then cut back past what the local layer still holds, then several that share a start.
    for lengths in [[100], [130], [900], [880], [200], [600, 600, 610, 50]]:
        prompts = [[*text[:length], int(random.integers(TOKENS))] for length in lengths]
        sequences = [model.new_sequence(prompt, 0, processor, scored_from=len(prompt)) for prompt in prompts]
        list(model.run(sequences, Work(4, 1024)))
        for sequence in sequences:
            expected = log_softmax(tiny.logits(sequence.tokens))[sequence.prompt_length - 1 : -1].max(1)
            np.testing.assert_allclose([score.logprob for score in sequence.scores], expected, atol=1e-4)
        reused.append([sequence.num_reused for sequence in sequences])
    assert reused[:5] == [[0], [64], [128], [832], [0]]  # in whole pages
    assert sum(count >= 192 for count in reused[5]) >= 2


def test_truncate_keeps_the_end(model):
    (prompt,) = random_prompts(5, [200])
    options = {"max_new_tokens": 6, "temperature": 0}
    assert model.generate([prompt], truncate=True, **options) == model.generate([prompt[-90:]], **options)
    assert model.generate("b" * 10**6 + "c", truncate=True, **options) == model.generate("b" * 89 + "c", **options)


def test_calls_may_overlap(model):
    prompts = ["one", "two and", "three of them", "4"]
    alone = [model.generate(prompt, seed=0, max_new_tokens=60)[0].text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: "".join(model.stream(prompt, seed=0, max_new_tokens=60)), prompts)) == alone


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[TOKENS]], {}, f"id {TOKENS} is outside"),
        (["a", [-1]], {}, r"prompts\[1\].*-1 is outside"),
        ([[1.0]], {}, "whole token ids"),
        ([[True]], {}, "whole token ids"),
        ([1, 2], {}, "text or a list"),
        (["\ud800"], {}, "not valid Unicode"),
        ([[1] * 97], {}, "truncate=True"),
        (["a" * 10_000], {}, "10,000 characters.*truncate=True"),
        ([functools.reduce(lambda nest, _: [nest], range(10_000), [])], {}, "whole token ids"),
        ([[1] * 90], {"max_new_tokens": 7}, "max_new_tokens=6"),
        (["a"], {"max_new_tokens": 96, "truncate": True}, "at most 95"),
        (["a"], {"temperature": float("nan")}, "^temperature is nan"),
        (["a"], {"top_p": 1.5}, "from 0 to 1"),
        (["a"], {"stop": [""]}, "not empty"),
        (["a"], {"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
    ],
)
def test_bad_input_is_refused(model, prompts, options, message):
    with pytest.raises(launcher.InputError, match=message):
        model.generate(prompts, **options)


def test_no_prompts_give_no_completions_and_an_empty_one_starts_a_document(model):
    assert model.generate([]) == []
    assert model.generate("", max_new_tokens=1)[0].prompt_tokens == list(model.vocabulary.end_tokens)
