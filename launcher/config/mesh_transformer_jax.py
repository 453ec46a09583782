"""The JSON of mesh-transformer-jax, which made GPT-J. Its `cores_per_replica` is often edited, so it is not trusted."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.spec import ModelSpec

NAME = "mesh-transformer-jax"
MOST_SHARDS = 8  # its scripts for one host assert this


def recognises(fields: Fields) -> bool:
    return "d_model" in fields.values and "n_vocab" in fields.values


def read(path: Path, fields: Fields) -> Config:
    layers = fields.integer("layers", most=MOST_LAYERS)
    width = fields.integer("d_model")
    heads = fields.integer("n_heads")
    rotary = fields.choice("pe", {"rotary": True, "fixed": False})
    fields.choice("norm", {"layernorm": None})
    spec = ModelSpec(
        family="gpt-j",
        layers=layers,
        heads=heads,
        width=width,
        mlp_width=4 * width,
        vocab_size=fields.integer("n_vocab"),
        context=fields.integer("seq"),
        windows=(None,) * layers,
        rotary_dims=fields.integer("pe_rotary_dims", width // heads) if rotary else 0,
        activation="gelu_tanh",
        norm_epsilon=1e-5,
        scaled_attention=True,
        tied_head=False,
        **FEATURES["gpt-j"],
    )
    bucket = fields.text("bucket")
    folder = fields.text("model_dir")
    return Config(
        path,
        spec,
        NAME,
        fields,
        checkpoint=f"gs://{bucket}/{folder}" if bucket and folder else None,
        implies_gpt2_tokens=True,
        batch=fields.integer("per_replica_batch", 1, most=4096),
    )


def legal_shard_counts(spec: ModelSpec) -> list[int]:
    """The shard counts that divide both the heads and the vocabulary."""
    common = math.gcd(spec.heads, spec.vocab_size)
    return [count for count in range(1, common + 1) if common % count == 0]


def script_shard_counts(spec: ModelSpec) -> list[int]:
    """The legal shard counts that its scripts for one host take."""
    return [count for count in legal_shard_counts(spec) if count <= MOST_SHARDS]


def mesh_transformer_jax_values(spec: ModelSpec, shards: int, earlier: Mapping[str, Any]) -> dict[str, Any]:
    positions = {"pe": "rotary", "pe_rotary_dims": spec.rotary_dims} if spec.rotary_dims else {"pe": "fixed"}
    return {
        "layers": spec.layers,
        "d_model": spec.width,
        "n_heads": spec.heads,
        "n_vocab": spec.vocab_size,
        "norm": "layernorm",
        **positions,
        "seq": spec.context,
        "cores_per_replica": shards,
        "per_replica_batch": earlier.get("per_replica_batch", 1),
    }
