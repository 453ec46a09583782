"""What each client's parameters come to. No server runs."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from launcher.mesh.shapes import Work
from launcher.server.bodies import ChatBody, CompletionBody
from launcher.server.errors import APIError
from launcher.server.parameters import parse_parameters
from launcher.server.request import chat_request, completion_request
from launcher.server.sampler_order import ORDER_PARAMETERS
from launcher.server.served_model import ServedModel
from launcher.server.uncomputed import UNCOMPUTED

# The keys that each client sends, with every sampler off.
SILLY_TAVERN = {
    **dict.fromkeys(["max_new_tokens", "max_tokens", "n_predict", "num_predict"], 16),
    **dict.fromkeys(["temperature", "top_p", "typical_p", "typical", "tfs", "num_beams", "length_penalty"], 1),
    **dict.fromkeys(["repetition_penalty", "rep_pen", "repeat_penalty", "rep_pen_slope", "guidance_scale"], 1),
    **dict.fromkeys(["encoder_repetition_penalty", "smoothing_curve"], 1),
    **dict.fromkeys(["min_p", "frequency_penalty", "presence_penalty", "top_k", "skew", "min_length", "min_tokens"], 0),
    **dict.fromkeys(["smoothing_factor", "dry_multiplier", "dry_penalty_last_n", "max_tokens_second", "top_a"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "mirostat", "mirostat_mode", "xtc_probability", "nsigma"], 0),
    **dict.fromkeys(["top_n_sigma", "min_keep", "no_repeat_ngram_size", "penalty_alpha", "rep_pen_range"], 0),
    **dict.fromkeys(["repetition_penalty_range", "repeat_last_n"], 0),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens", "include_reasoning", "temperature_last"], True),
    **dict.fromkeys(["do_sample", "cache_prompt", "spaces_between_special_tokens", "trim_stop"], True),
    **dict.fromkeys(["early_stopping", "ban_eos_token", "ignore_eos"], False),
    **dict.fromkeys(["stop", "stopping_strings", "banned_strings", "logit_bias"], ()),
    **dict.fromkeys(["custom_token_bans", "negative_prompt", "grammar", "grammar_string"], ""),
    **dict.fromkeys(["truncation_length", "num_ctx"], 8192),
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "xtc_threshold": 0.1,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "dry_sequence_breakers": '["\\n"]',
    "sampler_order": [6, 0, 1, 3, 4, 2, 5],
    "api_type": "ooba",
}
MIKUPAD = {"max_tokens": 16, "repetition_penalty": 1, "repetition_penalty_range": 8, "penalize_nl": False, "tfs": 1}
OTHERS = {"top_k": -1, "stop": "", "seed": -1, "n_predict": -1, "response_format": {"type": "text"}, "tools": []}


@pytest.fixture(scope="module")
def served(model):
    return ServedModel(model, "tiny", Work(1, 96), None)


@pytest.fixture
def request_of(served):
    def parse(body):
        content = json.dumps({"prompt": [1, 2, 3, 4], **body}).encode()
        return completion_request(parse_parameters(CompletionBody, content), served)

    return parse


@pytest.mark.parametrize("body", [SILLY_TAVERN, MIKUPAD, OTHERS, {"stop": [""], "structured_outputs": {"json": None}}])
def test_values_that_change_nothing_are_taken(request_of, body):
    assert request_of(body).processor.params == request_of({}).processor.params


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"max_completion_tokens": 3, "max_tokens": 3}, {"max_new_tokens": 3}),
        ({"min_tokens": 2, "stop_token_ids": [7]}, {"min_new_tokens": 2, "stop_token": [7]}),
        ({"no_repeat_ngram_size": 3, "typical": 0.5}, {"no_repeat_ngram": 3, "typical_p": 0.5}),
        ({"bad_words": ["the"], "ban": [[4, 5]]}, {"ban": [[4, 5], "the", " the"]}),
        ({"logit_bias": [[1, False], [2, 0.5]]}, {"logit_bias": {1: -math.inf, 2: 0.5}}),
        ({"use_beam_search": True, "n": 2}, {"beams": 2, "samples": 2, "temperature": 0}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"ban_eos_token": True}, {"min_new_tokens": 96}),
        ({"rep_pen": 1.1, "rep_pen_range": 20}, {"repetition_penalty": 1.1}),
        ({"n_probs": 3}, {"top_logprobs": 3}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"guided_json": '{"type": "null"}'}, {"json_schema": {"type": "null"}}),
        ({"structured_outputs": {"choice": ["a.b", "c d"]}}, {"regex": r"a\.b|c d"}),
    ],
)
def test_other_names_and_forms(request_of, body, fields):
    assert request_of(body).processor.params == replace(request_of({}).processor.params, **fields)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"mirostat": 2}, "mirostat is 2, but only 0"),
        ({"dry_multiplier": 0.8}, "only 0"),
        ({"grammar": "root ::= 'a'"}, 'only ""'),
        ({"rep_pen_range": 19, "rep_pen": 1.1}, "rep_pen_range is 19"),
        ({"penalize_nl": False, "presence_penalty": 1}, "only true"),
        ({"temperature_last": True, "temperature": 2, "typical_p": 0.5}, "in the order temperature, typical_p"),
        ({"samplers": ["top_p", "top_k"], "top_k": 4, "top_p": 0.5}, "in the order top_k, top_p"),
        ({"samplers": ["temperature"], "top_k": 4}, "in the order top_k"),
        ({"rep_pen": 0}, "rep_pen is 0, but"),
        ({"bad_words": [1]}, "bad_words is [1], but"),
        ({"response_format": {"type": "json_schema"}}, "but it must be"),
        ({"tool_choice": "required"}, 'only "none"'),
    ],
)
def test_values_that_would_change_the_result_are_refused_by_the_clients_name(request_of, body, words):
    with pytest.raises(APIError) as refusal:
        request_of(body)
    assert (refusal.value.status, refusal.value.param) == (400, next(iter(body)))
    assert words in str(refusal.value)


def test_two_names_must_agree(request_of):
    with pytest.raises(APIError, match="n_predict is 2 and max_tokens is 1, but they set the same thing"):
        request_of({"max_tokens": 1, "n_predict": 2})


def test_a_grammar_that_is_compiling_holds_up_no_other_request(request_of, monkeypatch):
    compiling, release = threading.Event(), threading.Event()

    has_timed_out = []

    def slow_grammar(*_):
        compiling.set()
        has_timed_out.append(not release.wait(60))

    monkeypatch.setattr("launcher.tokenizer.grammar.Grammar", slow_grammar)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(request_of, {"regex": "a"})
        assert compiling.wait(60)
        request_of({})
        release.set()
    assert has_timed_out == [False]


def test_a_clients_context_cuts_the_prompt(request_of):
    assert request_of({"truncation_length": 19}).prompts == [[2, 3, 4]]
    assert request_of({"truncate_prompt_tokens": 2, "prompt": [1] * 200 + [5]}).prompts == [[1, 5]]
    with pytest.raises(APIError, match="no room"):
        request_of({"truncation_length": 16})


def test_min_p_before_the_temperature_keeps_the_same_tokens(request_of):
    params = request_of({"temperature_last": True, "temperature": 1.7, "min_p": 0.1, "top_p": 0.9}).processor.params
    logits = np.random.default_rng(0).normal(0, 2, 1000)
    ratios = np.exp(logits - logits.max())
    assert params.top_p_first
    assert np.array_equal(np.exp((logits - logits.max()) / 1.7) >= params.min_p, ratios >= 0.1)


def test_no_value_of_any_parameter_is_an_unexpected_error(served, request_of):
    forms = ["response_format", "structured_outputs", "guided_json", "guided_choice", "seed", "n_predict"]
    names = {*CompletionBody.model_fields, *UNCOMPUTED, *ORDER_PARAMETERS, *forms} - {"json_schema", "regex"}
    values = [True, -1, 3, 1.5, 10**400, math.nan, math.inf, "", "\ud800", [], [[]], [None], [[1, []]], ["\ud800"]]
    refused = 0
    for name in sorted(names):
        for value in [*values, {"type": []}, {"1": {}}, [{}], [10**400]]:
            body = {"top_p": 0.5, "rep_pen": 1.1, name: value}
            try:
                request_of(body)
                content = json.dumps({"messages": [1], **body}).encode()
                chat_request(parse_parameters(ChatBody, content), [1], served)
            except APIError as error:
                assert error.status in (400, 413)
                refused += 1
    assert refused > 1000
