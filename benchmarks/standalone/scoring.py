"""Times `launch score` beside transformers' sliding window, in turns, and compares their perplexities.

Both run in float32 on this machine's processor, with loading and compiling left out. It needs torch and transformers.
"""

import math
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

import launcher
from benchmarks.common.arguments import parser_with_text
from benchmarks.common.inputs import folder_of, token_stream
from launcher.cli.documents import DocumentList
from launcher.cli.scoring import score_documents, scoring_work
from launcher.engine.sliding_window import sliding_windows


def our_perplexity(model: Any, path: Path, context: int) -> float:
    documents = DocumentList([path], model.vocabulary)
    work = scoring_work(documents, context, context // 2, 0)
    (sums,) = score_documents([model], documents, work, context, context // 2)
    return math.exp(-sums.logprob / sums.tokens)


def their_perplexity(model: Any, ids: list[int], context: int) -> float:
    """transformers at its best: it keeps no cache, and makes only the logits that are scored."""
    import torch

    total = 0.0
    with torch.inference_mode():
        for start, first_scored, stop in sliding_windows(len(ids), context, context // 2):
            inputs = torch.tensor([ids[start : stop - 1]])
            logits = model(inputs, use_cache=False, logits_to_keep=stop - first_scored).logits[0]
            targets = torch.tensor(ids[first_scored:stop])
            total += float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return math.exp(total / (len(ids) - 1))


def compare(name: str, text: Path, tokens: int, rounds: int, path: Path) -> str:
    """A row of the table. The text's first tokens are written to `path`."""
    import torch
    import transformers

    ours = launcher.load(name, devices="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.float32).eval()
    context = ours.plan.demand.context
    content = ours.tokenizer.decode(list(islice(token_stream(text, name), tokens)))
    path.write_text(content, "utf-8")
    ids = ours.tokenizer.encode(content)
    our_perplexity(ours, path, context)  # compiles
    their_perplexity(theirs, ids[:64], context)
    our_times = []
    their_times = []
    for _ in range(rounds):
        started = time.perf_counter()
        our_value = our_perplexity(ours, path, context)
        our_times.append(time.perf_counter() - started)
        time.sleep(0.1)  # until the kernels' workers have stopped spinning
        started = time.perf_counter()
        their_value = their_perplexity(theirs, ids, context)
        their_times.append(time.perf_counter() - started)
    rates = [f"{(len(ids) - 1) / statistics.median(times):,.0f}" for times in (our_times, their_times)]
    ratio = statistics.median(slow / fast for slow, fast in zip(their_times, our_times, strict=True))
    return f"| {name} | {rates[0]} | {rates[1]} | {ratio:.2f}x | {our_value:.4f} | {their_value:.4f} |"


def main() -> None:
    parser = parser_with_text(__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt2", "gpt-neo-125m"])
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | Tokens a second | transformers | Ratio | Perplexity | transformers |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory(prefix="launch-scoring-") as scratch:
        for name in arguments.models:
            row = compare(name, arguments.text, arguments.tokens, arguments.rounds, Path(scratch, "text.txt"))
            print(row, flush=True)
