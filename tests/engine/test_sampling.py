"""Sampling against distributions worked out by sorting, and what ends a completion."""

import numpy as np
import pytest

import launcher
from launcher.tokenizer.detokenizer import Detokenizer
from tests.reference.decoding import processed
from tests.reference.numpy_model import log_softmax
from tests.tiny import END, TOKENS, byte_tokenizer, make_tiny

PROMPT = [7, 200, 7, 31]


def expected_distribution(
    logits, temperature, top_k=0, top_p=1.0, min_p=0, typical_p=1, entmax=False, top_p_first=False, **processors
):
    if entmax:
        candidates = np.maximum(
            0.3 * logits - np.linspace(0.3 * logits.max() - 1, 0.3 * logits.max(), 9999)[:, None], 0
        )
        return min(candidates ** (1 / 0.3), key=lambda weights: abs(weights.sum() - 1))
    scores = processed(logits, PROMPT, len(PROMPT), **processors)
    order = np.argsort(-scores)[: top_k or None]
    kept = np.exp(log_softmax(scores[order] / temperature))
    worth = np.exp(log_softmax(scores[order])) if top_p_first else kept
    kept[np.cumsum(worth) - worth >= top_p] = 0
    kept[kept < min_p * kept.max()] = 0
    if typical_p < 1:
        left = kept[kept > 0] / kept.sum()
        by_distance = np.argsort(np.abs(np.log(left) - left @ np.log(left)))
        kept[by_distance[np.cumsum(left[by_distance]) - left[by_distance] >= typical_p]] = 0
    probabilities = np.zeros(len(scores))
    probabilities[order] = kept / kept.sum()
    return probabilities


EVERY_FILTER = {"temperature": 1.2, "top_k": 12, "top_p": 0.7, "repetition_penalty": 1.8}

EVERY_CONTROL = {"temperature": 2.0, "top_k": 40, "top_p": 0.9, "min_p": 0.12, "typical_p": 0.7}
EVERY_CONTROL |= {"repetition_penalty": 1.8, "logit_bias": {7: 6.0, 8: 4.0}, "ban": [[31, 8], [7, 9]]}


@pytest.mark.parametrize(
    ("kernels", "options"),
    [
        ("numba", {"temperature": 1.0}),
        ("numba", {"temperature": 1.0, "entmax": True}),
        ("numba", {"temperature": 2.5, "top_k": 6}),
        ("numba", {"temperature": 1.5, "top_p": 0.6}),
        ("numba", {"temperature": 4.0, "top_p": 0.1}),
        ("numba", {"temperature": 3.0, "top_p": 0.6, "top_p_first": True}),
        ("numba", EVERY_FILTER),
        ("numba", {"temperature": 1.5, "min_p": 0.2}),
        ("numba", {"temperature": 1.0, "typical_p": 0.3}),
        ("numba", EVERY_CONTROL),
        ("numba", EVERY_CONTROL | {"top_k": 70}),  # too many for the shortlist
        ("numba", {"temperature": 1.0, "top_p": 0.5, "typical_p": 0.6}),
        ("jax", EVERY_CONTROL),
        ("jax", EVERY_FILTER),
        ("jax", {"temperature": 50.0, "top_k": 3}),  # most draws need the last round
        ("jax", {"temperature": 1.5, "top_p": 0.6}),
    ],
    indirect=["kernels"],
)
def test_draws_follow_the_distribution(tiny, kernels, options, request):
    if kernels == "jax" or {"min_p", "typical_p"} & options.keys():  # whose draws are slow otherwise
        request.getfixturevalue("optimized")
    draws = 4000
    completions = launcher.load(tiny, batch=64).generate(
        [PROMPT], max_new_tokens=1, samples=draws, seed=0, ignore_eos=True, **options
    )
    counts = np.bincount([completion.tokens[0] for completion in completions], minlength=TOKENS)
    expected = draws * expected_distribution(tiny.logits(PROMPT)[-1], **options)
    assert not counts[expected == 0].any()
    common = expected >= 10
    assert counts[common].all()
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 4 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-60}])
def test_the_narrowest_filters_are_greedy(model, options):
    greedy = model.generate([PROMPT], max_new_tokens=20, temperature=0)
    assert model.generate([PROMPT], max_new_tokens=20, **options) == greedy


def test_the_penalty_counts_generated_tokens_once_each(tiny, model):
    (completion,) = model.generate([PROMPT], max_new_tokens=30, temperature=0, repetition_penalty=1.3, ignore_eos=True)
    tokens = PROMPT + completion.tokens
    for length, scores in enumerate(tiny.logits(tokens)[len(PROMPT) - 1 : -1], len(PROMPT)):
        seen = list(set(tokens[:length]))
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        assert tokens[length] == scores.argmax()


def test_a_seed_repeats_and_nothing_else_does(model):
    def draw(**options):
        return [tuple(each.tokens) for each in model.generate("a", temperature=2, samples=3, **options)]

    assert draw(seed=5) == draw(seed=np.int64(5))
    assert len({*draw(seed=5), *draw(seed=6), *draw(), *draw()}) == 12


@pytest.mark.parametrize("named", [False, True])
def test_padding_rows_are_scored_but_never_picked(tmp_path, named):
    tiny = make_tiny(tmp_path, "gptj", vocab=TOKENS + 9)
    tiny.tensors["lm_head.bias"][TOKENS:] = 30
    if named:  # as in GPT-J's own tokenizer
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens([f"<|extratoken_{number}|>" for number in range(1, 10)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = launcher.load(tiny.save(), devices="cpu:3", mesh="model:3")
    for temperature in (0, 1, 1e9):
        (completion,) = model.generate([PROMPT], temperature=temperature, seed=0, logprobs=True, ignore_eos=True)
        assert max(completion.tokens) < TOKENS
        expected = log_softmax(tiny.logits(PROMPT)[-1])[completion.tokens[0]]
        assert completion.logprobs[0] == pytest.approx(expected, abs=1e-4)


def test_end_of_text_ends_a_completion_but_not_a_prompt(model):
    options = {"temperature": 100, "seed": 0, "samples": 16}
    free = model.generate([[END, 3]], ignore_eos=True, **options)
    assert any(END in completion.tokens for completion in free)
    for whole, cut in zip(free, model.generate([[END, 3]], **options), strict=True):
        ends = END in whole.tokens
        assert cut.tokens == (whole.tokens[: whole.tokens.index(END)] if ends else whole.tokens)
        assert cut.finish_reason == ("stop" if ends else "length")


def test_a_stop_string_cuts_text_tokens_and_logprobs(model):
    options = {"temperature": 3, "seed": 1, "logprobs": True, "ignore_eos": True}
    (whole,) = model.generate("a", **options)
    stop = whole.text[30:33]
    (cut,) = model.generate("a", stop=stop, **options)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert (cut.tokens, cut.logprobs) == (whole.tokens[: len(cut.tokens)], whole.logprobs[: len(cut.tokens)])
    assert "".join(model.stream("a", stop=stop, **options)) == cut.text


def streamed(tokenizer, tokens, stops=()):
    stream, pieces = Detokenizer(tokenizer, stops), []
    for token in tokens:
        stream.add(token)
        if stream.kept_tokens is not None:
            break
        pieces.append(stream.release())
    stream.close()
    return [*pieces, stream.release()], stream.kept_tokens


def test_streaming_holds_back_half_a_character():
    tokenizer = byte_tokenizer()
    pieces, _ = streamed(tokenizer, tokenizer.encode("é灯🌊").ids)
    assert pieces == ["", "é", "", "", "灯", "", "", "", "🌊", ""]


def test_pieces_add_up_to_the_decoded_tokens_for_any_bytes_and_stops():
    tokenizer, random = byte_tokenizer(), np.random.default_rng(0)
    pool = [*tokenizer.encode("the thin aé灯🌊").ids, END]
    for _ in range(1500):
        tokens = random.choice(pool, random.integers(1, 25)).tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=False)
        assert "".join(streamed(tokenizer, tokens)[0]) == text
        start = random.integers(len(text))
        stop = text[start : start + random.integers(1, 5)]
        pieces, kept = streamed(tokenizer, tokens, [stop, "never"])
        assert "".join(pieces) == text[: text.index(stop)]
        assert tokenizer.decode(tokens[:kept], skip_special_tokens=False).startswith("".join(pieces))


def test_a_seed_gives_the_same_tokens_on_both_kinds_of_kernels(tiny, model, monkeypatch):
    options = {"samples": 64, "max_new_tokens": 4, "seed": 5, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.3}
    expected = model.generate([PROMPT], **options)
    monkeypatch.setenv("LAUNCH_KERNELS", "jax")
    assert launcher.load(tiny, batch=64).generate([PROMPT], **options) == expected
