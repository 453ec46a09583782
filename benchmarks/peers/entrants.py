"""The engines as processes, each with the model in its own format."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import ROOT
from benchmarks.common.inputs import folder_of
from benchmarks.peers.engines import Job
from launcher.devices.cpu import usable_cores

PEERS = Path(os.environ.get("BENCHMARK_PEERS") or ROOT / "benchmarks/.peers").absolute()
PEER_PYTHON = PEERS / "run/bin/python"
SAME_SHAPE = {"gpt-neo-125m": "gpt2"}  # for engines that cannot run GPT-Neo
QUIET = {**os.environ, "CI": "true", "HF_HUB_OFFLINE": "1"}  # CI turns OpenVINO's telemetry off
LABELS = {
    "ctranslate2": "CTranslate2",
    "openvino": "OpenVINO GenAI",
    "llama_cpp": "llama.cpp",
    "openvino_refilling": "OpenVINO GenAI, refilling",
    "llama_cpp_placed": "llama.cpp",
    "llama_cpp_scoring": "llama.cpp",
}

Ask = Callable[[Job], dict[str, Any]]


@dataclass(frozen=True)
class Entrant:
    engine: str
    model: str
    precision: str = "float32"
    speculates: bool = False

    @property
    def is_ours(self) -> bool:
        return self.engine == "launch"

    @property
    def label(self) -> str:
        parts = [LABELS.get(self.engine, self.engine)]
        if self.precision == "int4":  # it shares a table with int8
            parts.append(self.precision)
        if self.speculates:
            parts.append("speculating")
        return ", ".join(parts)

    def prepare(self) -> None:
        """Does what only a first use needs: converting a peer's model, or rounding ours and caching the result."""
        path = self.converted()
        if self.is_ours and self.precision.startswith("int"):
            with self.running(path) as ask:
                ask(Job([[0]], 1))

    @contextlib.contextmanager
    def running(self, path: object) -> Iterator[Ask]:
        python = sys.executable if self.is_ours else PEER_PYTHON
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
            return _gguf_at(model, self.precision)
        return folder_of(model) if self.engine == "transformers" else model


def wait_for_quiet() -> None:
    """Waits until the last engine's threads have stopped spinning."""
    time.sleep(0.2)


def gguf_of(model: str, dtype: str) -> Path:
    convert = sys.executable, "-m", "launcher", "convert", "--config", model, "--to", "gguf", "--dtype", dtype
    return _once(f"{model}-{dtype}.gguf", *convert, "--output")


def _gguf_at(model: str, precision: str) -> Path:
    if precision == "int8":
        return gguf_of(model, "q8_0")
    exact = gguf_of(model, "float32")
    if precision == "float32":
        return exact
    kind = {"bfloat16": "BF16", "int4": "Q4_0"}[precision]  # which `launch convert` does not write
    return _once(f"{model}-{kind.lower()}.gguf", PEER_PYTHON, "-m", "benchmarks.peers.llama_quantize", exact, kind)


def _once(name: str, *command: Any) -> Path:
    """Runs a converter, whose last argument is the output."""

    def convert(output: Path) -> None:
        subprocess.run([*command, output], env=QUIET, stdout=sys.stderr, check=True, cwd=ROOT)

    return made_once(name, convert)


def made_once(name: str, write: Callable[[Path], None]) -> Path:
    """A file or folder that is kept with the peers. `write` makes it if it is absent."""
    path = PEERS / name
    if not path.exists():
        partial = path.with_name(f"partial-{name}")
        write(partial)
        partial.rename(path)
    return path
