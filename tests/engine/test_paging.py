"""The paged cache under both kinds of kernels, with the real model: preemption, sharing, memory and broken rows."""

from dataclasses import replace

import numpy as np
import psutil
import pytest

import launcher
from launcher.engine import segments
from launcher.engine.core import Engine
from launcher.mesh.shapes import LOGIT_ROWS, Work, WorkShape
from launcher.sampling_params import SamplingParams
from tests.tiny import make_tiny, random_prompts

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}


def run(model, shape, prompts, **options):
    engine, processor = Engine(model.executor, shape, model.proposer), model.input_processor(SamplingParams(**options))
    sequences = [model.new_sequence(prompt, 0, processor) for prompt in prompts]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while not all(sequence.is_ended for sequence in sequences):
        engine.step()
    return engine, sequences


def test_a_preempted_sequence_ends_the_same(tmp_path, kernels):
    model = launcher.load(make_tiny(tmp_path, "gpt_neo", context=256, window=70))
    prompts = random_prompts(0, [20, 50, 3, 61])
    options = {"max_new_tokens": 150, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "ignore_eos": True}
    (roomy, expected), (tight, found) = (
        run(model, WorkShape(4, 256, pages), prompts, logprobs=True, **options) for pages in (16, 7)
    )
    assert roomy.scheduler.preemptions == 0 < tight.scheduler.preemptions
    for one, other in zip(expected, found, strict=True):
        assert one.tokens == other.tokens
        logprobs = [[score.logprob for score in each.prompt_scores + each.scores] for each in (one, other)]
        np.testing.assert_allclose(*logprobs, rtol=0, atol=0 if kernels == "numba" else 2e-5)


def test_a_broken_sequence_fails_alone_and_its_pages_harm_no_later_one(tmp_path, kernels):
    tiny = make_tiny(tmp_path, "gptj", context=256)
    tiny.tensors["transformer.wte.weight"][7] = np.nan
    tiny.tensors["lm_head.bias"][7] = -100  # so that no other sequence meets it
    model = launcher.load(tiny.save())
    prompts = [[7] * 100, [1] * 30, [2, 7], [3] * 5]
    _, sequences = run(model, WorkShape(4, 256, 8), prompts, max_new_tokens=100, **GREEDY)
    assert [bool(sequence.error) for sequence in sequences] == [True, False, True, False]
    for sequence in sequences[1::2]:
        tiny.check(sequence.completion())


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_steps_of_2048_rows_through_a_program_for_each_two_layers(tmp_path, kernels, monkeypatch):
    monkeypatch.setattr(segments, "_WORTH_A_DISPATCH", 1)
    tiny = make_tiny(tmp_path, "gpt_neo", layers=6, heads=2, head_dim=8, context=1024, window=100)
    model = launcher.load(tiny)
    prompts = random_prompts(0, [900, 1, 64, 300, 257, 500])
    _, sequences = run(model, WorkShape.holding(8, 1024, 2048), prompts, max_new_tokens=3, **GREEDY)
    for sequence in sequences:
        tiny.check(sequence.completion())
    layers = [key for key in model.executor.programs.compiled if key[0] == "layers"]
    assert {windows for _, (windows,), _ in layers} == {(None, 100)}
    assert max(rows for _, _, ((_, _, rows), _) in layers) == 2048


def test_no_sampling_option_compiles_the_model_again(tiny, kernels):
    model = launcher.load(tiny)
    common = {"max_new_tokens": 3, "ignore_eos": True, "no_speculation": True}
    model.generate([[1]], temperature=0, **common)
    known = set(model.executor.programs.compiled)
    for options in [{"top_k": 3, "top_p": 0.5, "repetition_penalty": 2}, {"entmax": True, "logprobs": True}]:
        model.generate([[1]], **options, **common)
    added = {key[0] for key in model.executor.programs.compiled.keys() - known}
    assert added == (set() if kernels == "numba" else {"sample"})


def test_on_the_cpu_a_cache_takes_memory_only_as_it_fills(tmp_path):
    model = launcher.load(make_tiny(tmp_path, heads=4, head_dim=64, context=2048))
    shape = WorkShape.holding(128, 2048)
    run(model, shape, [[1]], max_new_tokens=2)  # which compiles
    before = psutil.Process().memory_info().rss
    engine, _ = run(model, shape, random_prompts(0, [200] * 4), max_new_tokens=2)
    allocated = model.plan.memory(engine.shape, scoring=False).cache
    assert allocated > 10**9
    assert psutil.Process().memory_info().rss - before < allocated / 20


def test_short_memory_leaves_fewer_pages_and_as_many_sequences(tmp_path):
    plan = launcher.load(make_tiny(tmp_path, context=1024)).plan
    work = Work(16, 1024)
    full = plan.shape_for(work)
    memory = plan.memory(full, scoring=False)
    tight = replace(plan, budget=memory.total - 3 * memory.cache // 4).shape_for(work)
    assert tight == replace(full, pages=full.pages // 4)
    assert (tight.sequences_at_once(1024), tight.sequences_at_once(200)) == (4, 16)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_a_step_of_one_row_does_not_copy_a_large_pool(tiny, kernels):
    model = launcher.load(tiny)
    shape = WorkShape.holding(256, 128)
    run(model, shape, [[1]], max_new_tokens=2, temperature=0, ignore_eos=True)
    pool_bytes = model.executor.empty_cache(shape)[0].keys.nbytes
    programs = [program for key, program in model.executor.programs.compiled.items() if key[0] == "layers"]
    assert [program.memory_analysis().temp_size_in_bytes < pool_bytes / 4 for program in programs] == [True, True]


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_a_large_steps_logits_are_made_in_blocks(tmp_path, kernels, monkeypatch):
    monkeypatch.setattr("launcher.mesh.planner.PREFILL_ROWS", 1024)  # as on an accelerator
    tiny = make_tiny(tmp_path, "gpt2", context=700, layers=1)
    model = launcher.load(tiny, devices="cpu:2", mesh="data:2")
    for completion in model.generate(random_prompts(0, [650, 300, 20, 290]), max_new_tokens=1, **GREEDY):
        tiny.check(completion)
    assert max(static[0] for name, static, _ in model.executor.programs.compiled if name == "logits") == LOGIT_ROWS
