"""200 prompts of mixed lengths, each continued to its end of line: our whole command, beside the peers' generating."""

import json
import random
import sys
import tempfile
from pathlib import Path

from engines import Job
from entrants import Entrant, passages, tokenizer_of
from measured import launch, prompt_lines

MODEL, PROMPTS, MOST_TOKENS = "gpt-neo-125m", 200, 128


def main(text: Path) -> None:
    tokenizer, chance = tokenizer_of(MODEL), random.Random(0)
    encoded = [tokenizer.encode(passage).ids for passage in passages(text)[: PROMPTS + 20]]
    prompts = [tokens[: chance.randint(4, len(tokens))] for tokens in encoded]
    warm_up, prompts = prompts[:20], prompts[20:]
    tokens = range(tokenizer.get_vocab_size())
    ends = [token for token in tokens if "\n" in tokenizer.decode([token])] + [tokenizer.token_to_id("<|endoftext|>")]

    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        options = "--devices", "cpu", "--temperature", 0, "--stop", "\n", "--max-new-tokens", MOST_TOKENS, "--overwrite"
        for batch in (warm_up, prompts):
            given.write_text(prompt_lines(batch))
            seconds = launch("predict", "--config", MODEL, "--prompts", given, "--output", made, *options).seconds
        ours = [json.loads(line)["tokens"] for line in made.read_text("utf-8").splitlines()]
    lengths = sorted(map(len, ours))
    print(f"{sum(map(len, prompts))} tokens in, {sum(lengths)} out ({lengths[0]} to {lengths[-1]} each)\n")
    print("| Engine | Seconds | launch's lead | Same tokens |\n|---|---|---|---|")
    print(f"| launch | {seconds:.1f} | | |", flush=True)
    for entrant in (Entrant("openvino_refilling", MODEL), Entrant("transformers", MODEL)):
        with entrant.running(entrant.converted()) as ask:
            ask(Job(warm_up, 2, end_tokens=ends))
            answer = ask(Job(prompts, MOST_TOKENS, end_tokens=ends))
        same = sum(theirs[: len(own)] == own for own, theirs in zip(ours, answer["tokens"], strict=True))
        print(
            f"| {entrant.label} | {answer['seconds']:.1f} | {answer['seconds'] / seconds:.2f}x | {same} of {PROMPTS} |"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
