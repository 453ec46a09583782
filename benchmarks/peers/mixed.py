"""Prompts of mixed lengths, each continued greedily to its end of line, by engines that are warm and take turns."""

import contextlib
import random
import sys
from collections import defaultdict
from itertools import chain, takewhile

from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import passages, tokenizer_of
from benchmarks.peers.engines import BATCH, Job, Prompts
from benchmarks.peers.entrants import Entrant, wait_for_quiet

MODEL = "gpt-neo-125m"
MOST_TOKENS = 128


def prompts_by_round(texts: Prompts, count: int) -> list[Prompts]:
    """A warm-up's prompts, and then `count` for each round. No text comes twice, or a cache would know it.

    All have the same longest prompt, since our programs are compiled for that length.
    """
    chance = random.Random(0)
    prompts = [tokens[: chance.randint(4, len(tokens))] for tokens in texts]
    rounds = [prompts[start : start + count] for start in range(BATCH, len(prompts), count)]
    longest = min(max(map(len, own)) for own in rounds)
    warm_up = [list(chain(*texts[:BATCH])), *prompts[1:BATCH]]
    return [[prompt[:longest] for prompt in own] for own in (warm_up, *rounds)]


def before_end(tokens: list[int], ends: list[int]) -> list[int]:
    """A completion without its end token and padding, which only some engines return."""
    return list(takewhile(lambda token: token not in ends, tokens))


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--precision", default="float32", choices=["float32", "int8"])
    parser.add_argument("--prompts", type=int, default=200, help="in each round (default: 200)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", action="store_true", help="time it too, which takes ten times as long")
    arguments = parser.parse_args()
    if arguments.transformers and arguments.precision != "float32":
        parser.error("--transformers needs --precision float32")

    tokenizer = tokenizer_of(MODEL)
    texts = passages(arguments.text)[-(BATCH + arguments.rounds * arguments.prompts) :]
    warm_up, *rounds = prompts_by_round([tokenizer.encode(text).ids for text in texts], arguments.prompts)
    ends = [token for token in range(tokenizer.get_vocab_size()) if "\n" in tokenizer.decode([token])]
    ends.append(tokenizer.token_to_id("<|endoftext|>"))

    ours = Entrant("launch", MODEL, arguments.precision, speculates=True)
    field = [ours, Entrant("openvino_refilling", MODEL, arguments.precision)]
    if arguments.transformers:
        field.append(Entrant("transformers", MODEL))
    ours.prepare()
    seconds = defaultdict(list)
    made = defaultdict(list)
    with contextlib.ExitStack() as stack:
        asks = {entrant: stack.enter_context(entrant.running(entrant.converted())) for entrant in field}
        for entrant, ask in asks.items():
            ask(Job(warm_up, 2 if entrant.engine == "transformers" else MOST_TOKENS, end_tokens=ends))
        for number, prompts in enumerate(rounds, 1):
            print(f"round {number} of {len(rounds)}", file=sys.stderr)
            for entrant, ask in asks.items():
                wait_for_quiet()
                response = ask(Job(prompts, MOST_TOKENS, end_tokens=ends))
                seconds[entrant].append(response["seconds"])
                made[entrant] += [before_end(tokens, ends) for tokens in response["tokens"]]

    tokens_in = sum(map(len, chain(*rounds)))
    print(f"{MODEL}, {arguments.precision}: {len(made[ours])} prompts, with {tokens_in} tokens in all\n")
    print("| Engine | Seconds | Tokens out | launch's lead | By round | For a token out | Same tokens |")
    print("|---" * 7 + "|")
    # Rounded engines write different texts, so their work differs too.
    tokens_out = {entrant: sum(map(len, made[entrant])) for entrant in field}
    print(f"| launch | {sum(seconds[ours]):.1f} | {tokens_out[ours]} | | | | |")
    for peer in field[1:]:
        lead = sum(seconds[peer]) / sum(seconds[ours])
        by_round = [theirs / own for own, theirs in zip(seconds[ours], seconds[peer], strict=True)]
        same = sum(own == theirs for own, theirs in zip(made[ours], made[peer], strict=True))
        print(
            f"| {peer.label} | {sum(seconds[peer]):.1f} | {tokens_out[peer]} | {lead:.2f}x | "
            f"{min(by_round):.2f}x to {max(by_round):.2f}x | {lead * tokens_out[ours] / tokens_out[peer]:.2f}x | "
            f"{same} of {len(made[ours])} |"
        )
