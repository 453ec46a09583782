"""The features that a config's family implies, and that it has no keys for."""

from typing import Any

from launcher.spec import Family

_GPT_J = {"parallel_block": True, "shared_norm": True, "qkv_bias": False, "out_bias": False, "head_bias": True}
# Fields of ModelSpec, where they differ from GPT-2's.
FEATURES: dict[Family, dict[str, Any]] = {
    "gpt2": {},
    "gpt-neo": {"qkv_bias": False},
    "gpt-j": _GPT_J,
    "gpt-neox": {"rotary_pairing": "halves"},
    "codegen": _GPT_J,
}
