"""200 prompts of mixed lengths, each continued to its end of line: our whole command, beside the peers' generating."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import passages, tokenizer_of
from benchmarks.common.measured import launch, prompt_lines
from benchmarks.peers.engines import Job
from benchmarks.peers.entrants import Entrant

MODEL = "gpt-neo-125m"
PROMPTS = 200
MOST_TOKENS = 128


def main() -> None:
    text = parser_with_text(__doc__).parse_args().text
    tokenizer = tokenizer_of(MODEL)
    chance = random.Random(0)
    encoded = [tokenizer.encode(passage).ids for passage in passages(text)[: PROMPTS + 20]]
    prompts = [tokens[: chance.randint(4, len(tokens))] for tokens in encoded]
    warm_up, prompts = prompts[:20], prompts[20:]
    tokens = range(tokenizer.get_vocab_size())
    ends = [token for token in tokens if "\n" in tokenizer.decode([token])] + [tokenizer.token_to_id("<|endoftext|>")]

    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "in.jsonl")
        made = Path(folder, "out.jsonl")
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
            response = ask(Job(prompts, MOST_TOKENS, end_tokens=ends))
        same = sum(theirs[: len(own)] == own for own, theirs in zip(ours, response["tokens"], strict=True))
        lead = response["seconds"] / seconds
        print(f"| {entrant.label} | {response['seconds']:.1f} | {lead:.2f}x | {same} of {PROMPTS} |")
