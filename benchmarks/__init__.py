"""The measurements behind docs/performance.md. `python -m benchmarks` lists them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent  # of the clone
