"""Tiny models with settings files beside them, and transformers as their judge."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.command import SHARED, environment, records
from tests.originals import write_json
from tests.tiny import MERGES, TOKENS, make_tiny, vocabulary

FINE_TUNES = SHARED / "fine-tunes"
needs_shared = pytest.mark.skipif(not FINE_TUNES.is_dir(), reason="../shared is not here")
needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")


def with_files(folder, *, slow=False, spare_rows=3, config=None, **files):
    tiny = make_tiny(folder, "gpt_neo", vocab=TOKENS + spare_rows, tokenizer=not slow, **config or {})
    if slow:
        write_json(folder / "vocab.json", vocabulary())
        (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES), "utf-8")
    for name, values in files.items():
        write_json(folder / f"{name}.json", values)
    return tiny


def in_transformers(script, *folders):
    command = [sys.executable, "-c", f"import json, sys, torch, transformers\n{script}", *folders]
    return records(subprocess.check_output(command, text=True, env=environment(HF_HUB_OFFLINE=1)))
