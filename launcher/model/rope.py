"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.spec import ModelSpec


def rope_cos_sin_table(spec: ModelSpec) -> np.ndarray:
    """Cosines and sines [2, context, rotary_dims / 2], of angles rounded to float32 as the original's are."""
    exponents = np.arange(0, spec.rotary_dims, 2, dtype=np.float32) / spec.rotary_dims
    frequencies = 1 / np.float32(spec.rotary_base) ** exponents
    angles = np.outer(np.arange(spec.context, dtype=np.float32), frequencies)
    return np.stack([np.cos(angles), np.sin(angles)])


def apply_rope(qkv: Array, cos_sin: Array, spec: ModelSpec) -> Array:
    """Rotates the queries and keys of qkv [rows, 3, heads, head_dim] by cos_sin [2, rows, rotary_dims / 2]."""
    cos, sin = cos_sin[:, :, None, None]
    x = qkv[:, :2, :, : spec.rotary_dims]
    if spec.rotary_pairing == "adjacent":
        first, second = x[..., 0::2], x[..., 1::2]
        pair_axis = -1
    else:
        first, second = jnp.split(x, 2, -1)
        pair_axis = -2
    rotated = jnp.stack([first * cos - second * sin, second * cos + first * sin], pair_axis)
    # Joined, not set in place: on jax 0.10's CPU, such an update gives wrong values once a reshape is fused with it.
    queries_and_keys = jnp.concatenate([rotated.reshape(x.shape), qkv[:, :2, :, spec.rotary_dims :]], -1)
    return jnp.concatenate([queries_and_keys, qkv[:, 2:]], 1)
