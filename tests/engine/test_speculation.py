"""Speculation changes no result, and stops when it does not pay."""

import itertools
from dataclasses import replace

import pytest

import launcher
from launcher.engine import speculative
from launcher.engine.model import Model
from launcher.engine.speculative import Proposer, repeated
from tests.opening import planning
from tests.tiny import make_tiny, random_prompts

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 300}
SAMPLED = {"seed": 3, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1, "max_new_tokens": 300, "logprobs": True}


@pytest.fixture
def always_proposing(monkeypatch):
    """A tiny model's steps are too short for draft tokens to pay."""
    monkeypatch.setattr(speculative, "_MOST_DEBT", float("inf"))


@pytest.mark.parametrize(("family", "mesh"), [("gpt_neo", "data:1"), ("gptj", "data:2,model:2")])
@pytest.mark.usefixtures("optimized")
def test_results_are_the_same_in_every_bit(tmp_path, always_proposing, family, mesh):
    loaded = launcher.load(make_tiny(tmp_path, family, context=512, window=9), devices="cpu:4", mesh=mesh)
    cases = [GREEDY, SAMPLED | {"ignore_eos": True}, SAMPLED | {"stop": ["a", "7"]}]
    for has_draft_model, options in itertools.product([False, True], cases if mesh == "data:1" else cases[:1]):
        model = Model(
            loaded.executor, loaded.plan, loaded.vocabulary, loaded.defaults, loaded.weight_bytes, loaded.group
        )
        model.proposer = proposer = Proposer(model.executor, has_draft_model)
        prompts = random_prompts(0, [200, 1, 30])
        plain = model.generate(prompts, no_speculation=True, **options)
        assert proposer.proposed == 0
        assert model.generate(prompts, **options) == plain
        if has_draft_model and "stop" not in options:  # the draft model is mostly right, and its mistakes are caught
            assert 0.6 * proposer.proposed < proposer.accepted <= proposer.proposed - (options is not GREEDY)
        elif options is GREEDY:
            assert proposer.accepted > 0


def test_proposals_that_lose_time_become_rare(tmp_path, monkeypatch):
    model = launcher.load(make_tiny(tmp_path, context=1024))
    ticks = itertools.count()

    def slow_and_wrong(_tokens, _matches, most):
        list(itertools.islice(ticks, 10))
        return [0][:most]

    monkeypatch.setattr(model.executor.programs, "clock", ticks.__next__)
    monkeypatch.setattr(speculative, "repeated", lambda *asked: slow_and_wrong(*asked) if asked[1] else [])
    model.generate([[1]], max_new_tokens=1000, seed=0, ignore_eos=True)
    assert 0 < model.proposer.proposed < 30


def test_repeats_are_found_at_their_latest_and_longest():
    assert repeated([1, 2, 3, 9, 1, 2, 4, 5, 1, 2], [4, 2], 7) == [4, 5]
    assert repeated([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4], [4, 2], 3) == [5, 9, 3]
    assert repeated([7] * 9, [8], 5) == [7] * 5
    assert repeated([1, 2], [4, 2], 7) == repeated([1], [2], 7) == []


def test_the_draft_model_is_left_out_when_memory_is_short():
    plan = planning("gpt-j-6b", "cpu").candidates[0].plan
    roomy, tight = (replace(plan, budget=budget * 10**9).draft_model_bytes for budget in (64, 20))
    assert (roomy, tight) == (pytest.approx(6.2e9, rel=0.02), 0)


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_repeats_are_proposed_on_the_xla_kernels_too(tmp_path, kernels):
    tiny = make_tiny(tmp_path, "gptj", context=256)
    model = launcher.load(tiny)
    for completion in model.generate(random_prompts(0, [50, 3]), **GREEDY | {"max_new_tokens": 150, "logprobs": True}):
        tiny.check(completion)
    assert model.proposer.accepted > 20


def test_an_embedding_that_is_only_looked_up_does_not_count_towards_a_draft_model():
    small, larger = (planning(name, "cpu").candidates[0].plan for name in ("pythia-70m", "pythia-160m"))
    assert small.demand.footprint.weights(1) > 100e6
    assert small.draft_model_bytes == 0 < larger.draft_model_bytes


def test_int8_gets_a_draft_of_its_layers_in_int4_where_that_spares_much_reading():
    def draft_bytes(name, precision):
        plan = planning(name, "cpu").candidates[0].plan
        demand = replace(plan.demand, footprint=plan.demand.footprint.at_precision(precision))
        return replace(plan, demand=demand, budget=64 * 10**9).draft_model_bytes

    assert draft_bytes("gpt-j-6b", "int8") == 28 * 12 * 4096**2 * 4.5 / 8
    assert draft_bytes("gpt2", "int8") == draft_bytes("gpt-j-6b", "int4") == 0
