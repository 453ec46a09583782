"""The engines as processes, each with the model in its own format."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.common.inputs import folder_of
from benchmarks.peers.engines import Job
from launcher.devices.cpu import usable_cores

PEERS = Path(os.environ.get("BENCHMARK_PEERS") or ROOT / "benchmarks/.peers")
PEER_PYTHON = PEERS / "run/bin/python"
SAME_SHAPE = {"gpt-neo-125m": "gpt2"}  # for engines that cannot run GPT-Neo
QUIET = {**os.environ, "CI": "true", "HF_HUB_OFFLINE": "1"}  # CI turns OpenVINO's telemetry off
LABELS = {
    "ctranslate2": "CTranslate2",
    "openvino": "OpenVINO GenAI",
    "llama_cpp": "llama.cpp",
    "openvino_refilling": "OpenVINO GenAI, refilling",
}

Ask = Callable[[Job], dict[str, Any]]


@dataclass(frozen=True)
class Entrant:
    engine: str
    model: str
    precision: str = "float32"
    speculates: bool = False

    @property
    def label(self) -> str:
        return LABELS.get(self.engine, self.engine) + (", speculating" if self.speculates else "")

    @contextlib.contextmanager
    def running(self, path: object) -> Iterator[Ask]:
        python = sys.executable if self.engine == "launch" else PEER_PYTHON
        setup = self.engine, path, usable_cores(), self.precision, self.speculates
        command = [python, "-m", "benchmarks.peers.engines", *map(str, setup)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            (PEERS / "log").open("a") as log,
            subprocess.Popen(command, **pipes, stderr=log, text=True, env=QUIET, cwd=ROOT) as process,
        ):

            def ask(job: Job) -> dict[str, Any]:
                print(json.dumps(vars(job)), file=process.stdin, flush=True)
                line = process.stdout.readline()
                if not line:
                    sys.exit(f"{self.label} failed: see {log.name}")
                return json.loads(line)

            yield ask

    def converted(self) -> object:
        """The model in the form that the engine loads."""
        model = self.model
        is_int8 = self.precision == "int8"
        if self.engine.startswith("openvino"):
            export = PEERS / "export/bin/optimum-cli", "export", "openvino", "--task", "text-generation-with-past"
            kind = "int8" if is_int8 else "fp32"
            return _once(f"{model}-{kind}.ov", *export, "--weight-format", kind, "--model", folder_of(model))
        if self.engine == "ctranslate2":
            converter = PEERS / "run/bin/ct2-transformers-converter"
            return _once(f"{model}.ct2", converter, "--force", "--model", folder_of(model), "--output_dir")
        if self.engine.startswith("llama_cpp"):
            return gguf_of(model, "q8_0" if is_int8 else "float32")
        return folder_of(model) if self.engine == "transformers" else model


def gguf_of(model: str, dtype: str) -> Path:
    convert = sys.executable, "-m", "launcher", "convert", "--config", model, "--to", "gguf", "--dtype", dtype
    return _once(f"{model}-{dtype}.gguf", *convert, "--output")


def _once(name: str, *command: Any) -> Path:
    """Runs a converter, whose last argument is the output."""
    path = PEERS / name
    if not path.exists():
        partial = path.with_name(f"partial-{name}")
        subprocess.run([*command, partial], env=QUIET, stdout=sys.stderr, check=True)
        partial.rename(path)
    return path
