"""The logits processors and beam search, written plainly in NumPy, with no cache and no limit on the candidates."""

import numpy as np


def processed(
    logits, tokens, prompt_length, *, repetition_penalty=1, presence_penalty=0, frequency_penalty=0,
    no_repeat_ngram=0, min_new_tokens=0, ban=(), logit_bias=None, stop_token=(),
):  # fmt: skip
    """The logits that follow `tokens`. Only `stop_token` ends a text."""
    scores, generated = logits.copy(), tokens[prompt_length:]
    for token, bias in (logit_bias or {}).items():
        scores[token] += bias
    for token in set(tokens):
        scores[token] *= 1 / repetition_penalty if scores[token] > 0 else repetition_penalty
    for token in set(generated):
        scores[token] -= presence_penalty + frequency_penalty * generated.count(token)
    ngrams = [tokens[end - no_repeat_ngram : end] for end in range(no_repeat_ngram, len(tokens) + 1)]
    for *start, last in [*ban, *filter(None, ngrams)]:
        if not start or tokens[-len(start) :] == start:
            scores[last] = -np.inf
    if len(generated) < min_new_tokens:
        scores[list(stop_token)] = -np.inf
    return scores


def greedy(logits_after, prompt, count, **options):
    tokens = list(prompt)
    for _ in range(count):
        token = int(processed(logits_after(tokens), tokens, len(prompt), **options).argmax())
        if token in options.get("stop_token", ()):
            break
        tokens.append(token)
    return tokens[len(prompt) :]


def beam_search(logprobs_after, prompt, count, *, beams, length_penalty=1, **options):
    """The hypotheses, best first."""
    running, ended, ends = [(0.0, [])], [], options.get("stop_token", ())
    for length in range(1, count + 1):
        continuations = []
        for total, new in running:
            scores = processed(logprobs_after(prompt + new), prompt + new, len(prompt), **options)
            continuations += [(total + score, [*new, token]) for token, score in enumerate(scores)]
        continuations.sort(reverse=True)
        for total, new in continuations[:beams]:
            if new[-1] in ends or length == count:
                ended.append((total / length**length_penalty, [token for token in new if token not in ends]))
        ended = sorted(ended, reverse=True)[:beams]
        running = [(total, new) for total, new in continuations if new[-1] not in ends][:beams]
        if len(ended) == beams and running[0][0] / length**length_penalty <= ended[-1][0]:
            break
    return [new for _, new in ended]
