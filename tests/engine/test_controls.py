"""Biases, penalties, bans, beams and grammars, against plain NumPy and against transformers' recorded tokens."""

import json
import random
import re
import weakref

import numpy as np
import pytest

import launcher
from launcher import InputError
from launcher.engine.draft_model import make_draft_model
from launcher.engine.speculative import Payoff, Proposer
from launcher.mesh.shapes import Work
from launcher.sampling_params import SamplingParams
from launcher.tokenizer.grammar import Matcher
from tests.command import ROOT
from tests.reference.decoding import beam_search, greedy
from tests.reference.numpy_model import log_softmax
from tests.tiny import END, TOKENS, make_tiny

# Each logits processor is a loop of thousands of steps unless XLA optimizes it.
pytestmark = pytest.mark.usefixtures("optimized")

PROMPT = [7, 200, 7, 31]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20, 300]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def steered(tiny):
    """A model of this file's own, whose programs are optimized. Every call has the same shape."""
    return launcher.load(tiny, batch=4)


def together(model, requests):
    """The ended sequences of (prompt, options) pairs that share one engine."""
    sequences = []
    for prompt, options in requests:
        processor = model.input_processor(SamplingParams.from_keywords(options))
        sequences += [model.new_sequence(prompt, sample, processor) for sample in range(processor.params.samples)]
    engine, waiting = model.engine(Work(64, 96)), list(sequences)
    while not all(sequence.is_ended for sequence in sequences):
        while waiting and engine.scheduler.room:
            engine.scheduler.add(waiting.pop(0))
        engine.step()
    return sequences


def completions(model, prompt, **options):
    return [sequence.completion() for sequence in together(model, [(prompt, options)])]


def random_controls(chance, tokens):
    """Some controls, about tokens that the model is known to pick."""
    starts = chance.sample(range(len(tokens) - 3), 4)
    every = {
        "repetition_penalty": 1.3,
        "presence_penalty": chance.uniform(-1, 2),
        "frequency_penalty": chance.uniform(-0.3, 1),
        "no_repeat_ngram": chance.choice([1, 2, 3, 5]),
        "ban": [tokens[start : start + chance.randint(2, 4)] for start in starts] + [[0]],
        "logit_bias": {token: chance.uniform(-3, 3) for token in chance.sample(tokens, 3)},
        "min_new_tokens": 6,
        "stop_token": [tokens[-chance.randint(1, 12)]],
    }
    return {name: value for name, value in every.items() if chance.random() < 0.5}


def check_mixed_batch(tiny, model, cases):
    """Runs greedy rows and beams under random controls together, and compares each with the reference."""

    def logits_after(tokens):
        return tiny.logits(tokens)[-1]

    def real_logits(tokens):
        return logits_after(tokens)[:TOKENS]

    def real_logprobs(tokens):
        return log_softmax(logits_after(tokens))[:TOKENS]

    chance, requests, expected = random.Random(0), [], []
    for case in range(cases):
        prompt = chance.choices(range(4), k=chance.choice([1, 9, 58]))
        controls = random_controls(chance, prompt + greedy(real_logits, prompt, 12))
        if case % 4 == 3:
            controls |= {"beams": 3, "length_penalty": chance.choice([0.5, 2])}
            expected += beam_search(real_logprobs, prompt, 12, **controls)[:2]
            controls["samples"] = 2
        else:
            expected.append(greedy(real_logits, prompt, 12, **controls))
        requests.append((prompt, controls | {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}))
    assert [sequence.completion().tokens for sequence in together(model, requests)] == expected


def test_controls_and_beams_equal_the_reference_in_a_mixed_batch(tiny, steered):
    check_mixed_batch(tiny, steered, 24)


@pytest.mark.parametrize("kernels", ["jax"], indirect=True)
def test_so_they_do_on_the_xla_kernels_with_replicas_and_a_padded_split_vocabulary(tmp_path, kernels):
    tiny = make_tiny(tmp_path, "gptj", vocab=TOKENS + 9, layers=1)
    tiny.tensors["lm_head.bias"][TOKENS:] = 5
    model = launcher.load(tiny.save(), devices="cpu:4", mesh="data:2,model:2", batch=8)
    check_mixed_batch(tiny, model, 8)
    options = {"regex": "[a-c]{5}", "temperature": 0}
    assert re.fullmatch("[a-c]{5}", completions(model, PROMPT, **options)[0].text)


@pytest.mark.parametrize("grammar", [{}, {"regex": "([a-e]{2} the){12}"}], ids=["free", "regex"])
def test_neither_a_batch_nor_speculation_changes_a_draw(steered, grammar, monkeypatch):
    options = {"seed": 3, "max_new_tokens": 70, "top_k": 30, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9}
    options |= {"presence_penalty": 0.3, "frequency_penalty": 0.1, "no_repeat_ngram": 20, "min_new_tokens": 70}
    options |= {"ban": ["ab"], "logit_bias": {5: 1}, "top_logprobs": 3, **grammar}
    plain = {"seed": 1, "top_p": 0.8, "repetition_penalty": 1.2, "max_new_tokens": 30}
    alone = [completions(steered, PROMPT, no_speculation=True, **each)[0] for each in (options, plain)]
    mixed = together(steered, [(PROMPT, options), (PROMPT, plain), ([9], {"beams": 2, "max_new_tokens": 9})])
    assert [sequence.completion() for sequence in mixed[:2]] == alone
    monkeypatch.setattr(Payoff, "record", lambda *_: None)  # so that no timing rests the draft
    proposer = Proposer(steered.executor, True)
    proposer._draft_model = make_draft_model(steered.executor)
    monkeypatch.setattr(steered, "proposer", proposer)
    assert completions(steered, PROMPT, **options) == alone[:1]
    assert proposer.accepted > proposer.proposed / 2 > 0


def test_top_logprobs_are_the_models_own_with_or_without_beams(tiny, steered):
    for search in ({"temperature": 0}, {"beams": 3}):
        (made,) = completions(steered, PROMPT, top_logprobs=5, max_new_tokens=6, presence_penalty=2, **search)
        tokens = PROMPT + made.tokens
        logprobs = log_softmax(tiny.logits(tokens))[:-1]
        own = logprobs[range(len(logprobs)), tokens[1:]]
        np.testing.assert_allclose(made.prompt_logprobs + made.logprobs, own, atol=1e-4)
        for listed, expected in zip(made.prompt_top_logprobs + made.top_logprobs, logprobs, strict=True):
            assert list(listed) == np.argsort(-expected)[:5].tolist()
            np.testing.assert_allclose(list(listed.values()), expected[list(listed)], atol=1e-4)


@pytest.mark.parametrize("options", [{"temperature": 3, "seed": 0}, {"beams": 4}])
def test_every_completion_fits_its_schema(steered, options):
    for made in completions(steered, PROMPT, json_schema=SCHEMA, samples=4, max_new_tokens=90, **options):
        value = json.loads(made.text)
        assert (list(value), made.finish_reason) == (["name", "size"], "stop")
        assert len(value["name"]) <= 6 and value["size"] in (1, 20, 300)


def test_a_pattern_takes_the_likeliest_token_that_fits(tiny, steered):
    digits = [steered.tokenizer.encode(digit)[0] for digit in "0123456789"]
    others = [[token] for token in range(TOKENS) if token not in digits]
    expected = greedy(lambda tokens: tiny.logits(tokens)[-1], PROMPT, 7, ban=others)
    (made,) = completions(steered, PROMPT, regex=r"\d{7}", temperature=0)
    assert (made.tokens, made.finish_reason) == (expected, "stop")
    (cut,) = completions(steered, PROMPT, regex=r"\d{7}", temperature=0, max_new_tokens=3)
    assert (cut.tokens, cut.finish_reason) == (expected[:3], "length")


def test_beams_end_at_a_stop_string_as_at_its_token(steered):
    letters = {steered.tokenizer.encode(letter)[0]: 9.0 for letter in "xyz"}
    options = {"beams": 4, "samples": 4, "max_new_tokens": 8, "logit_bias": letters, "frequency_penalty": 1}
    by_string = completions(steered, PROMPT, stop="y", **options)
    assert by_string == completions(steered, PROMPT, stop_token=steered.tokenizer.encode("y"), **options)
    assert "stop" in [each.finish_reason for each in by_string]


def test_a_sequence_that_cannot_go_on_fails_alone(steered, monkeypatch):
    def advance(matcher, token, advance=Matcher.advance):
        advance(matcher, 0 if steered.tokenizer.decode([token]) == "q" else token)  # the next mask then raises

    monkeypatch.setattr(Matcher, "advance", advance)
    stuck, broken = {"regex": "xy", "ban": ["y"]}, {"regex": "xqy"}
    failing = [stuck, stuck | {"beams": 2}, broken, broken | {"beams": 2}]
    requests = [{"seed": 0, "max_new_tokens": 9}, *failing, {"regex": "x", "beams": 2, "samples": 2}]
    fine, *failed, found, one_too_many = together(steered, [(PROMPT, options) for options in requests])
    assert [fine.completion()] == completions(steered, PROMPT, **requests[0])
    assert found.completion().text == "x"
    reasons = ["leave no token"] * 2 + ["cannot be followed"] * 2 + ["found only 1"]
    for sequence, reason in zip([*failed, one_too_many], reasons, strict=True):
        assert isinstance(sequence.error, InputError) and reason in str(sequence.error)


def test_rules_at_their_limits_compile_nothing_more(steered):
    completions(steered, PROMPT, ban=[[1]], max_new_tokens=9)
    programs = set(steered.executor.programs.compiled)
    bans = [[token] for token in range(1, 200)] + [[END] * 1849]
    biases = dict.fromkeys(range(200, TOKENS), -np.inf)
    (made,) = completions(steered, PROMPT, ban=bans, logit_bias=biases, no_repeat_ngram=32, max_new_tokens=9)
    assert made.tokens == [0] * 9
    assert set(steered.executor.programs.compiled) == programs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 5}, "logprobs is 5.*use top_logprobs"),
        ({"top_logprobs": 21}, "from 0 to 20"),
        ({"min_p": 1.5}, "min_p is 1.5"),
        ({"presence_penalty": float("nan")}, "presence_penalty is nan"),
        ({"ban": [5]}, "ban holds 5"),
        ({"ban": [""]}, "ban holds ''"),
        ({"ban": [[TOKENS]]}, "ban has the token id 262, which is outside"),
        ({"ban": ["xy" * 500] * 3}, "over the limit of 2,048 tokens"),
        ({"logit_bias": {TOKENS: 1}}, "logit_bias has the token id 262"),
        ({"logit_bias": {"a": 1}}, "the key 'a'"),
        ({"logit_bias": {1: 101}}, "from -100 to 100"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "limit is 1,024"),
        ({"stop_token": [TOKENS]}, "stop_token has the token id 262"),
        ({"beams": 2, "temperature": 1}, "draws nothing at random"),
        ({"beams": 2, "samples": 3}, "only 2 completions"),
        ({"regex": "a", "json_schema": {}}, "cannot be combined"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos would go on"),
        ({"json_schema": "{}"}, "must be a JSON object"),
    ],
)
def test_a_bad_option_is_refused_before_any_step(steered, options, message):
    with pytest.raises(InputError, match=message):
        steered.generate([], **options)


@pytest.mark.hub
def test_gpt2_gives_transformers_tokens_under_each_control():
    model = launcher.load("gpt2", batch=4)
    cases = json.loads((ROOT / "tests/reference/controls.json").read_text())["cases"]
    requests = [(model.tokenizer.encode(case["prompt"]), case["options"] | {"temperature": 0}) for case in cases]
    expected = [tokens for case in cases for tokens in case["completions"]]
    assert [sequence.completion().tokens for sequence in together(model, requests)] == expected


def test_a_search_keeps_only_the_grammar_states_of_its_beams(steered, monkeypatch):
    alive = weakref.WeakSet()
    counts = []
    copy = Matcher.copy

    def counted_copy(matcher):
        twin = copy(matcher)
        alive.add(twin)
        counts.append(len(alive))
        return twin

    monkeypatch.setattr(Matcher, "copy", counted_copy)
    completions(steered, PROMPT, beams=3, regex="[a-z]{200}", max_new_tokens=40)
    assert len(counts) >= 3 * 39
    assert max(counts) < 20
