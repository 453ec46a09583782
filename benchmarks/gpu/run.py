"""Checks and times an NVIDIA card, with random weights of the true shapes. It needs no network.

Each part runs in a process of its own and prints JSON lines. `--rehearse` runs them on the CPU with small shapes,
which proves only that they run.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import ROOT

CAP_BYTES = 3.5e9
HOLD = """
import torch
kept = torch.empty(int(0.9 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


def run(*command: object, **settings: object) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in settings.items()}
    words = [sys.executable, *map(str, command)]
    return subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True, check=False)


def say(**facts: object) -> None:
    print(json.dumps(facts), flush=True)


@contextlib.contextmanager
def card_held() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        holder.kill()


def reports(rehearse: bool) -> None:
    """What `doctor` and `plan` say of the card in each state."""
    states = {"free": {}, "hidden": {"CUDA_VISIBLE_DEVICES": ""}, "steered": {"JAX_PLATFORMS": "cpu"}, "held": {}}
    for state, settings in states.items():
        with card_held() if state == "held" and not rehearse else contextlib.nullcontext():
            doctor = json.loads(run("-m", "launcher", "doctor", "--json", **settings).stdout)
            plan = run("-m", "launcher", "plan", "--config", "gpt-j-6b", "--format", "json", **settings)
        findings = {check["name"]: check["summary"] for check in doctor["checks"] if check["status"] != "ok"}
        say(
            state=state,
            devices=doctor["devices"],
            findings=findings,
            plan_status=plan.returncode,
            plan_said=plan.stderr,
        )


def numeric_tests(_rehearse: bool) -> None:
    chosen = (
        "products_on_every_kind or jax and (one_full_pass or 16_bit or draws_follow or non_finite or broken_weight)"
    )
    result = run("-m", "pytest", "-q", "--tb=line", "-k", chosen, "tests/model", "tests/engine", TEST_ON_ACCELERATOR=1)
    say(tests=result.stdout.splitlines()[-8:], status=result.returncode)


def measure(module: str, *arguments: object, rehearse: bool, **settings: object) -> None:
    flags = ["--rehearse"] if rehearse else []
    result = run("-m", f"benchmarks.gpu.{module}", *arguments, *flags, LAUNCH_KERNELS="jax", **settings)
    print(result.stdout, end="", flush=True)
    if result.returncode:
        say(failed=[module, *arguments], error=result.stderr[-1500:])


def our_speed(rehearse: bool) -> None:
    measure("ours", "limits", rehearse=rehearse)
    for precision in ("bfloat16", "auto", "int8"):
        measure("ours", "speed", "gpt-j-6b", precision, rehearse=rehearse)
    for model in ("gpt-neo-125m", "gpt-neo-2.7b"):
        measure("ours", "speed", model, "bfloat16", rehearse=rehearse)


def their_speed(rehearse: bool) -> None:
    for model in ("gpt-j-6b", "gpt-neo-125m", "gpt-neo-2.7b"):
        measure("theirs", model, rehearse=rehearse)


def accuracy(rehearse: bool) -> None:
    for model in ("gpt-neo-125m", "gpt-j-6b"):
        measure("ours", "accuracy", model, rehearse=rehearse)


def small_card(rehearse: bool) -> None:
    measure("ours", "capped", "gpt-neo-2.7b", "int8", "--cap", CAP_BYTES, rehearse=rehearse)


PARTS = {part.__name__: part for part in (reports, numeric_tests, our_speed, their_speed, accuracy, small_card)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.rehearse)
