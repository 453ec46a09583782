"""What the sampling controls and a JSON schema add to decoding, and the speed of beams beside transformers'."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import launcher
from benchmarks.common.inputs import folder_of
from launcher.engine.model import Model
from launcher.mesh.shapes import Work

PROMPTS = [f"In the year {1900 + 7 * number}, the keeper of the lighthouse wrote" for number in range(16)]
NEW_CONTROLS = {
    "min_p": 0.05,
    "typical_p": 0.95,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.2,
    "no_repeat_ngram": 4,
    "ban": [" the sea", " very", " of course"],
    "logit_bias": {262: -0.5, 3290: 1.0},
    "stop_token": [50255],
}
EVERY_CONTROL = NEW_CONTROLS | {"top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
SCHEMA = {
    "type": "array",
    "minItems": 100,  # so that it cannot end early
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "year": {"type": "integer"}, "lit": {"type": "boolean"}},
        "required": ["name", "year", "lit"],
        "additionalProperties": False,
    },
}
CASES = {
    "every control": EVERY_CONTROL,
    "and 5 top log-probabilities": EVERY_CONTROL | {"top_logprobs": 5},
    "without top-k and top-p": NEW_CONTROLS,
    "a JSON schema": {"json_schema": SCHEMA},
}


def seconds_a_token(model: Model, prompts: list[str], new_tokens: int, seed: int, **options: object) -> float:
    """The time of decoding alone, from when every sequence has its first token."""
    if "json_schema" not in options:
        options |= {"min_new_tokens": new_tokens} if "ban" in options else {"ignore_eos": True}
    processor = model.input_processor(model.defaults.resolve({"max_new_tokens": new_tokens, "seed": seed, **options}))
    sequences = [model.new_sequence(processor.encode(prompt), 0, processor) for prompt in prompts]
    engine = model.engine(Work(len(prompts), sequences[-1].longest))
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while not all(sequence.new_tokens for sequence in sequences):
        engine.step()
    before = sum(sequence.new_tokens for sequence in sequences)
    started = model.executor.programs.clock()
    while not all(sequence.is_ended for sequence in sequences):
        engine.step()
    return (model.executor.programs.clock() - started) / (sum(sequence.new_tokens for sequence in sequences) - before)


def controls(model: Model, name: str, prompts: list[str], new_tokens: int, rounds: int, **shared: object) -> None:
    """Each round runs every case once, and each time is divided by that round's plain one."""
    measure = partial(seconds_a_token, model, prompts, new_tokens, **shared)
    measure(0)  # which makes the draft model
    plain = []
    ratios: dict[str, list[float]] = {case: [] for case in CASES}
    for seed in range(rounds):
        plain.append(measure(seed))
        for case, options in CASES.items():
            ratios[case].append(measure(seed, **options) / plain[-1])
    print(f"{name}: {1 / statistics.median(plain):.0f} tokens/s with no control")
    for case, own in ratios.items():
        print(f"  {case}: {statistics.median(own) - 1:+.1%} time")


def timed(function: Callable[[], list[int]]) -> tuple[float, list[int]]:
    started = time.perf_counter()
    tokens = function()
    return time.perf_counter() - started, tokens


def beams(model: Model, name: str, new_tokens: int, rounds: int) -> None:
    import torch
    import transformers

    their_model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32).eval()
    prompt = model.tokenizer.encode(" ".join(PROMPTS[:3]))
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}

    def ours() -> list[int]:
        return model.generate([prompt], beams=4, **lengths)[0].tokens

    def theirs() -> list[int]:
        rows = their_model.generate(torch.tensor([prompt]), num_beams=4, do_sample=False, pad_token_id=0, **lengths)
        return rows[0, len(prompt) :].tolist()

    our_seconds, ratios = [], []
    for _ in range(rounds + 1):
        seconds, our_tokens = timed(ours)
        their_seconds, their_tokens = timed(theirs)
        our_seconds.append(seconds)
        ratios.append(their_seconds / seconds)
    rate = new_tokens / statistics.median(our_seconds[1:])
    agreement = "the same" if our_tokens == their_tokens else "other"
    print(f"four beams: {rate:.0f} tokens/s, {statistics.median(ratios[1:]):.2f} times transformers' speed", end="")
    print(f", with {agreement} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2", help="one with GPT-2's tokenizer")
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model = launcher.load(arguments.model)
    sizes = arguments.new_tokens, arguments.rounds
    controls(model, "one sequence", PROMPTS[:1], *sizes)
    controls(model, "one sequence, no speculation", PROMPTS[:1], *sizes, no_speculation=True)
    controls(model, "16 sequences", PROMPTS, arguments.new_tokens // 2, arguments.rounds)
    beams(model, arguments.model, *sizes)
