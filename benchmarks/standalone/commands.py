"""Times each command and Python call on a small and a large input, and checks how they grow at ten times the size.

It needs 5 GB in the folder.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import launcher
from benchmarks.common.arguments import parser_with_folder
from benchmarks.common.measured import Measurement, launch, prompt_lines
from benchmarks.common.random_models import shape_of, write_shards
from tests.serving import serving

SMALL = "gpt2"
LARGE = "gpt2-medium"
SENTENCE = "Ship {} came in before the storm, and the lighthouse keeper said"


def write_gpt_j(folder: Path, shards: int, **sizes: int) -> Path:
    spec = replace(shape_of("gpt-j-6b"), **sizes, windows=(None,) * sizes["layers"], rotary_dims=4)
    return write_shards(folder, replace(spec, mlp_width=4 * spec.width), shards)


def warm(*arguments: object) -> Measurement:
    """The better of two runs, of which the first may compile."""
    return min((launch(*arguments) for _ in range(2)), key=lambda run: run.seconds)


def cell(run: Measurement) -> str:
    return f"{run.seconds:.1f} s, {run.peak_bytes / 1e6:,.0f} MB"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def seconds_to_listen(config: str) -> float:
    started = time.perf_counter()
    with serving(config):
        return time.perf_counter() - started


def commands(folder: Path) -> None:
    print("| Command | Small | Large |\n|---|---|---|")
    models = SMALL, LARGE
    converted = folder / "converted"
    row("`doctor --config`", *(cell(warm("doctor", "--config", name)) for name in models))
    plans = ("--config", SMALL), ("--config", "gpt-j-6b", "--devices", "tpu-v3-2048", "--batch", 4096)
    row("`plan`", *(cell(warm("plan", *arguments)) for arguments in plans))
    one_token = "--max-new-tokens", 1, SENTENCE
    row("`predict`, one token", *(cell(warm("predict", "--config", name, *one_token)) for name in models))
    row("`serve`, until it listens", *(f"{min(map(seconds_to_listen, [name] * 2)):.1f} s" for name in models))
    row("`bench`", *(cell(launch("bench", "--config", name)) for name in models))
    gpt_js = [write_gpt_j(folder / f"j{width}", 8, layers=12, width=width) for width in (1024, 2048)]
    for target in ("safetensors", "orbax", "gguf", "gguf --dtype float16", "gguf --dtype q8_0", "mtj --shards 1"):
        runs = []
        for name in gpt_js if "mtj" in target else models:
            runs.append(cell(launch("convert", "--config", name, "--to", *target.split(), "--output", converted)))
            if converted.is_dir():
                shutil.rmtree(converted)
            else:
                converted.unlink()
        row(f"`convert --to {target}`", *runs)


def python(_folder: Path) -> None:
    def timed(call: Callable[[int], object]) -> str:
        """The time of the second call, on other text."""
        call(0)
        started = time.perf_counter()
        call(1)
        return f"{time.perf_counter() - started:.2f} s"

    def texts(turn: int, count: int) -> list[str]:
        return [f"{turn} {SENTENCE.format(number)}" for number in range(count)]

    print("| Call | Small | Large |\n|---|---|---|")
    row("`load`", *(timed(lambda _, name=name: launcher.load(name)) for name in (SMALL, LARGE)))
    model = launcher.load(SMALL)
    options = {"seed": 0, "ignore_eos": True}
    calls = {
        "`generate`, 16 tokens for 1 or 256 prompts": lambda turn, count: model.generate(
            texts(turn, count), max_new_tokens=16, **options
        ),
        "`stream`, 1 or 256 tokens": lambda turn, count: list(
            model.stream(texts(turn, 1)[0], max_new_tokens=count, **options)
        ),
        "`score`, 1 or 256 pairs": lambda turn, count: model.score((text, " no") for text in texts(turn, count)),
    }
    for label, call in calls.items():
        row(label, *(timed(lambda turn, call=call, count=count: call(turn, count)) for count in (1, 256)))


def growth(folder: Path) -> None:
    """Prints the growth of time and memory on a narrow model, so that bookkeeping shows."""

    def runs(name: str, layers: int = 12, shards: int = 8, prompts: int = 1) -> dict[str, Measurement]:
        model = write_gpt_j(folder / name, shards, layers=layers, heads=80, width=320, vocab_size=800)
        ids = prompt_lines(np.random.default_rng(0).integers(800, size=(prompts, 8)).tolist())
        predict = "predict", "--config", model, "--prompts", "-", "--max-new-tokens", 2
        first = launch(*predict, stdin=ids)
        found = {"`predict`": launch(*predict, stdin=ids)}
        if prompts == 1:
            found["`convert`"] = launch("convert", "--config", model, "--to", "safetensors", "--output", model / "out")
        if "compiling" in first.log and name.startswith("layers"):
            found["`predict`, compiling"] = first
        return found

    print("| Grown | Command | Usual | Ten times | Time | Memory |\n" + "|---" * 6 + "|")
    for grown, usual in {"prompts": 500, "layers": 28, "shards": 8}.items():
        before, after = (runs(f"{grown}{size}", **{grown: size}) for size in (usual, 10 * usual))
        for command in filter(after.__contains__, before):
            one = before[command]
            ten = after[command]
            ratios = f"{ten.seconds / one.seconds:.1f}x", f"{ten.peak_bytes / one.peak_bytes:.1f}x"
            row(f"{usual} {grown}", command, cell(one), cell(ten), *ratios)


def main() -> None:
    parts = {part.__name__: part for part in (commands, python, growth)}
    parser = parser_with_folder(__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(parts)}")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
            parts[name](Path(scratch))
