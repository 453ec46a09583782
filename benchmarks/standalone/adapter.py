"""Times the loading of GPT-J-6B's shape, in random bfloat16, with and without a LoRA on q_proj and v_proj.

At full size it needs 13 GB in the folder and 17 GB of memory, and 12 GB more if the file is to stay in the page cache.
"""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.common.arguments import parser_with_folder
from benchmarks.common.measured import Measurement, launch, prompt_lines
from benchmarks.common.random_models import random_tensors, shape_of
from launcher.checkpoints.writers import safetensors
from launcher.checkpoints.writers.export import Export
from launcher.config.dialects import bundled_configs, read_config
from launcher.spec import ModelSpec
from launcher.storage import PRECISIONS
from launcher.util.sizes import format_bytes


def write_base(folder: Path, spec: ModelSpec) -> None:
    config = read_config(bundled_configs()["gpt-j-6b"])
    tensors = random_tensors(spec, ml_dtypes.bfloat16)
    safetensors.write(Export(spec, tensors, config, None, (), folder.name, None, None, None), folder)


def write_lora(folder: Path, spec: ModelSpec, rank: int) -> None:
    random = np.random.default_rng(0)
    tensors = {}
    for layer in range(spec.layers):
        for module in ("q_proj", "v_proj"):
            name = f"base_model.model.transformer.h.{layer}.attn.{module}"
            tensors[f"{name}.lora_A.weight"] = random.normal(0, 0.02, (rank, spec.width)).astype(np.float32)
            tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.02, (spec.width, rank)).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def predict(base: Path, adapter: Path | str, precision: str) -> Measurement:
    model = ("--config", base, "--adapter", adapter, "--precision", precision, "--devices", "cpu")
    return launch("predict", *model, "--prompts", "-", "--max-new-tokens", 1, stdin=prompt_lines([[1]]))


def load_seconds(run: Measurement) -> float:
    return float(re.findall(r"loaded in ([\d.]+) s", run.log)[0])


def main() -> None:
    parser = parser_with_folder(__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=["auto", "bfloat16"])
    parser.add_argument("--runs", type=int, default=3, help="of each kind, in turns; the fastest counts")
    arguments = parser.parse_args()
    spec = replace(shape_of("gpt-j-6b"), layers=arguments.layers, windows=(None,) * arguments.layers)
    with tempfile.TemporaryDirectory(prefix="launch-adapter-", dir=arguments.folder) as scratch:
        base = Path(scratch, "base")
        lora = Path(scratch, "lora")
        write_base(base, spec)
        write_lora(lora, spec, arguments.rank)
        print("| Precision | Load | With the LoRA | Cost | Peak memory | With the LoRA |\n|---|---|---|---|---|---|")
        for precision in arguments.precision:
            plain_runs = []
            adapted_runs = []
            for _ in range(arguments.runs):
                plain_runs.append(predict(base, "none", precision))
                adapted_runs.append(predict(base, lora, precision))
            plain, adapted = (min(map(load_seconds, runs)) for runs in (plain_runs, adapted_runs))
            peaks = (format_bytes(max(run.peak_bytes for run in runs)) for runs in (plain_runs, adapted_runs))
            times = f"{plain:.1f} s | {adapted:.1f} s | {adapted / plain - 1:+.0%}"
            print(f"| {precision} | {times} | {' | '.join(peaks)} |")
