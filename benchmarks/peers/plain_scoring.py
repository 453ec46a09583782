"""Scores pairs with transformers alone, in float32 and one at a time, splitting them as lm-evaluation-harness does."""

import time

Scores = list[tuple[float, bool]]


def transformers_scores(folder: str, pairs: list[tuple[str, str]]) -> tuple[float, Scores, Scores]:
    """The seconds taken, the scores, and the scores if the logits are first rounded to float16."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def score(logits: torch.Tensor, target: torch.Tensor) -> tuple[float, bool]:
        logprobs = logits.double().log_softmax(-1)[range(len(target)), target]
        return float(logprobs.sum()), bool((logits.argmax(-1) == target).all())

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    exact = []
    rounded = []
    started = time.perf_counter()
    for context, continuation in pairs:
        tokens = torch.tensor(tokenizer(context + continuation).input_ids)
        target = tokens[len(tokenizer(context).input_ids) :]
        with torch.inference_mode():
            logits = model(tokens[None, :-1], use_cache=False, logits_to_keep=len(target)).logits[0]
        exact.append(score(logits, target))
        rounded.append(score(logits.half(), target))
    return time.perf_counter() - started, exact, rounded
