"""Writes a random GPT-J-6B as 8 slim shards and a GPT-Neo 2.7B as Mesh TensorFlow does, then predicts and converts.

It needs 25 GB in the folder, and 15 GB of memory.
"""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.arguments import parser_with_folder
from benchmarks.common.measured import launch
from benchmarks.common.random_models import random_tensors, shape_of, write_shards
from launcher.checkpoints.writers.huggingface import huggingface_tensors
from launcher.config.dialects import read_config
from tests.originals import NEO_2_7B, mesh_tensorflow_variables, write_bundle, write_json


def write_gpt_j(folder: Path) -> None:
    write_shards(folder, shape_of("gpt-j-6b"), 8)


def write_gpt_neo(folder: Path) -> None:
    spec = read_config(write_json(folder / "config.json", NEO_2_7B)).spec

    def variables() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in huggingface_tensors(random_tensors(spec, np.float32), spec, flax=False).items():
            yield from mesh_tensorflow_variables({name: tensor.read()})

    write_bundle(folder / "model.ckpt-400000", variables())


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
    copies = [piece.copy() for _ in range(size >> 28)]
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
        f"{run.peak_bytes / 1e9:.1f} GB | {rate} | {duplicating:.0f} s | "
        f"{converting.seconds:.0f} s, {converting.peak_bytes / 1e9:.1f} GB |"
    )


def main() -> None:
    scratch = parser_with_folder(__doc__).parse_args().folder / "launch-full-size"
    print("| Checkpoint | Size | Reading | Copying | Loading | Peak memory | Tokens/s | Duplicating | To safetensors |")
    print("|---" * 9 + "|")
    for label, write in (("GPT-J-6B, 8 slim shards", write_gpt_j), ("GPT-Neo 2.7B, Mesh TensorFlow", write_gpt_neo)):
        scratch.mkdir()
        try:
            write(scratch)
            measure(label, scratch)
        finally:
            shutil.rmtree(scratch)
