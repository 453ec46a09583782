"""Writes large random checkpoints as their own tools do, then predicts and converts.

They are a GPT-J-6B in 8 slim shards, a GPT-Neo 2.7B of Mesh TensorFlow, and 12 of NeoX-20B's layers in 4 ranks.
It needs 25 GB in the folder, 15 GB of memory, and torch for the last.
"""

import os
import re
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.arguments import parser_with_folder
from benchmarks.common.measured import launch
from benchmarks.common.random_models import random_tensors, shape_of, write_shards
from launcher.checkpoints.writers.huggingface import huggingface_tensors
from launcher.config.dialects import read_config
from launcher.config.huggingface import huggingface_values
from tests.gpt_neox_files import cut, native_settings, place_of
from tests.originals import NEO_2_7B, mesh_tensorflow_variables, write_bundle, write_json

NEOX_RANKS = 4


def write_gpt_j(folder: Path) -> None:
    write_shards(folder, shape_of("gpt-j-6b"), 8)


def write_gpt_neo(folder: Path) -> None:
    spec = read_config(write_json(folder / "config.json", NEO_2_7B)).spec

    def variables() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in huggingface_tensors(random_tensors(spec, np.float32), spec, flax=False).items():
            yield from mesh_tensorflow_variables({name: tensor.read()})

    write_bundle(folder / "model.ckpt-400000", variables())


def write_gpt_neox(folder: Path, layers: int, shape: str) -> None:
    import torch

    spec = replace(shape_of(shape), layers=layers, windows=(None,) * layers)
    by_layer = defaultdict(dict)
    for whole_name, tensor in huggingface_tensors(random_tensors(spec, np.float16), spec, flax=False).items():
        index, name = place_of(whole_name, layers)
        by_layer[index][name] = tensor
    step = folder / "global_step1"
    step.mkdir()
    for index, tensors in by_layer.items():
        parts = {name: cut(name, tensor.read(), NEOX_RANKS, True, False) for name, tensor in tensors.items()}
        for rank in range(NEOX_RANKS):
            state = {name: torch.from_numpy(np.array(own[rank], np.float16, order="C")) for name, own in parts.items()}
            torch.save(state, step / f"layer_{index:02}-model_{rank:02}-model_states.pt")
    settings = native_settings(huggingface_values(spec, (), "float16"))
    write_json(folder / "config.yml", settings | {"bias_gelu_fusion": True, "tokenizer_type": "HFGPT2Tokenizer"})


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(files: list[Path]) -> float:
    evict(files)
    started = time.perf_counter()
    buffer = bytearray(1 << 24)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - started


def seconds_to_copy(size: int) -> float:
    """The time to copy into fresh memory, as loading must."""
    started = time.perf_counter()
    piece = np.ones(1 << 28, np.uint8)
    copies = [piece.copy() for _ in range(max(1, size >> 28))]
    return (time.perf_counter() - started) * size / (len(copies) << 28)


def seconds_to_duplicate(files: list[Path], copy: Path) -> float:
    """The time to copy from the disk and onto it, as converting must."""
    evict(files)
    started = time.perf_counter()
    with copy.open("wb") as written:
        subprocess.run(["cat", *files], stdout=written, check=True)
        os.fsync(written.fileno())
    seconds = time.perf_counter() - started
    copy.unlink()
    return seconds


def measure(label: str, folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    reading = seconds_to_read(files)
    copying = seconds_to_copy(size)
    for _ in range(2):  # the first run compiles
        evict(files)
        run = launch("predict", "--config", folder, "--devices", "cpu", "--max-new-tokens", 16, "--ignore-eos", "a")
    loading, rate = (float(re.findall(pattern, run.log)[0]) for pattern in (r"loaded in (\S+)", r"(\S+) tokens/s"))
    duplicating = seconds_to_duplicate(files, folder / "copy")
    evict(files)
    converting = launch("convert", "--config", folder, "--to", "safetensors", "--output", folder / "converted")
    print(
        f"| {label} | {size / 1e9:.1f} GB | {reading:.1f} s | {copying:.1f} s | {loading:.1f} s | "
        f"{run.peak_bytes / 1e9:.1f} GB, {run.peak_bytes / size:.2f}x | {rate} | {duplicating:.0f} s | "
        f"{converting.seconds:.0f} s, {converting.peak_bytes / 1e9:.1f} GB |"
    )


def main() -> None:
    parser = parser_with_folder(__doc__)
    parser.add_argument("--only", choices=["gpt-j", "gpt-neo", "gpt-neox"])
    parser.add_argument("--neox-layers", type=int, default=12)
    parser.add_argument("--neox-shape", default="gpt-neox-20b", help="a bundled name: pythia-70m makes a small one")
    arguments = parser.parse_args()
    write_neox = partial(write_gpt_neox, layers=arguments.neox_layers, shape=arguments.neox_shape)
    cases = {
        "gpt-j": ("GPT-J-6B, 8 slim shards", write_gpt_j),
        "gpt-neo": ("GPT-Neo 2.7B, Mesh TensorFlow", write_gpt_neo),
        "gpt-neox": (f"{arguments.neox_layers} layers of {arguments.neox_shape}, {NEOX_RANKS} ranks", write_neox),
    }
    scratch = arguments.folder / "launch-full-size"
    print("| Checkpoint | Size | Reading | Copying | Loading | Peak memory | Tokens/s | Duplicating | To safetensors |")
    print("|---" * 9 + "|")
    for name in [arguments.only] if arguments.only else cases:
        label, write = cases[name]
        scratch.mkdir()
        try:
            write(scratch)
            measure(label, scratch)
        finally:
            shutil.rmtree(scratch)
