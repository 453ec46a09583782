"""Times the loading of a random GPT-J of 2.4 GB in each format that has checksums, with and without verifying them.

It needs torch, and 8 GB in the folder.
"""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.common.arguments import parser_with_folder
from benchmarks.common.measured import launch
from benchmarks.common.random_models import shape_of, write_shards

_RUNS = 15  # the fastest counts, since the cost of fresh memory varies severalfold on a virtual machine
_LOAD = """
import sys, time, jax, launcher
from launcher.checkpoints.extent import Checksum
if sys.argv[2] == "unverified":
    Checksum.verify = lambda self, *_: setattr(self, "is_verified", True)
started = time.perf_counter()
launcher.load(sys.argv[1], devices="cpu")
print(time.perf_counter() - started)
"""
_AS_TORCH = """
import sys, torch, safetensors.torch
torch.save(safetensors.torch.load_file(sys.argv[1]), sys.argv[2])
"""


def write_formats(scratch: Path) -> dict[str, Path]:
    shards = write_shards(scratch / "mtj", replace(shape_of("gpt-j-6b"), layers=4, windows=(None,) * 4), 8)
    launch("convert", "--config", shards, "--to", "safetensors", "--dtype", "bfloat16", "--output", scratch / "plain")
    pickled = shutil.copytree(scratch / "plain", scratch / "torch", ignore=shutil.ignore_patterns("*.safetensors"))
    files = scratch / "plain/model.safetensors", pickled / "pytorch_model.bin"
    subprocess.run([sys.executable, "-c", _AS_TORCH, *files], check=True)
    return {"mesh-transformer-jax, 8 shards": shards, "PyTorch": pickled}


def seconds_to_load(folder: Path, mode: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", _LOAD, folder, mode]))


def main() -> None:
    scratch = parser_with_folder(__doc__).parse_args().folder / "launch-loading"
    scratch.mkdir()
    try:
        print("| Format | Unverified | Verified | Cost |\n|---|---|---|---|")
        for label, folder in write_formats(scratch).items():
            runs = [[seconds_to_load(folder, mode) for mode in ("unverified", "verified")] for _ in range(_RUNS)]
            without, verified = map(min, zip(*runs, strict=True))
            print(f"| {label} | {without:.2f} s | {verified:.2f} s | {verified / without - 1:+.0%} |")
    finally:
        shutil.rmtree(scratch)
