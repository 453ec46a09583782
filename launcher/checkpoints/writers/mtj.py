"""A slim mesh-transformer-jax checkpoint, of any legal shard count."""

import contextlib
import json
import logging
import zipfile
from itertools import product
from pathlib import Path

import numpy as np

from launcher.checkpoints.formats.mtj_shards import FILES
from launcher.checkpoints.layouts.mesh_transformer_jax import TABLES, Merge, leaf_order
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor, sliceable
from launcher.checkpoints.writers.description import write_description
from launcher.checkpoints.writers.export import Export
from launcher.config.mesh_transformer_jax import (
    MOST_SHARDS,
    legal_shard_counts,
    mesh_transformer_jax_values,
    script_shard_counts,
)
from launcher.errors import InputError

log = logging.getLogger(__name__)


def check(export: Export) -> None:
    spec = export.spec
    has_usual_mlp = spec.mlp_width == 4 * spec.width and spec.activation == "gelu_tanh"
    has_its_layers = spec.family in ("gpt-j", "codegen")
    lacks = {
        f"{spec.family}'s layers": not has_its_layers,
        "local or unscaled attention": has_its_layers and (any(spec.windows) or not spec.scaled_attention),
        "another MLP than 4 times the width with the tanh GELU": not has_usual_mlp,
        "another norm epsilon than 1e-5": spec.norm_epsilon != 1e-5,
    }
    export.require("mesh-transformer-jax", FLOAT_TYPES, lacks)
    if export.shards not in (None, *legal_shard_counts(spec)):
        raise InputError(
            f"--shards {export.shards} must divide the {spec.heads} heads and the {spec.vocab_size} tokens. "
            f"Use one of: {', '.join(map(str, legal_shard_counts(spec)))}."
        )
    if (export.shards or 0) > MOST_SHARDS:
        log.warning("mesh-transformer-jax's device_sample.py and device_serve.py take at most %d shards", MOST_SHARDS)


def write(export: Export, folder: Path) -> None:
    spec = export.spec
    tensors = dict(export.tensors)
    step = export.step or 0
    shards = export.shards or max(script_shard_counts(spec))
    embedding = tensors["embedding.weight"]
    tensors.setdefault("head.weight", embedding)
    tensors.setdefault("embedding.bias", _constant(embedding, np.zeros(spec.width, embedding.dtype)))
    order = leaf_order(spec.layers, not spec.rotary_dims)
    stored = {name: tensors[name].transposed() if name in TABLES else tensors[name] for name in order}
    shares = {
        name: [_share(name, stored[name], merge, shard, shards, embedding.dtype) for shard in range(shards)]
        for name, merge in order.items()
    }
    shares["step"] = [_constant(embedding, np.array(step, np.int32))] * shards
    _write_shards(export, [folder / f"step_{step}" / f"shard_{shard}" for shard in range(shards)], shares)
    (folder / "meta.json").write_text(json.dumps({"step": step, "checkpoints": [step], "aux": {}}))
    own = export.config.fields.values if export.config.dialect == "mesh-transformer-jax" else {"bucket": "your-bucket"}
    # Its scripts read gs://<bucket>/<model_dir>, where a copy of this folder would lie.
    write_description(
        export, folder, {**own, **mesh_transformer_jax_values(spec, shards, own), "model_dir": export.name}
    )


def _constant(beside: Tensor, values: np.ndarray) -> Tensor:
    return sliceable(beside.file, values.shape, values.dtype, values.__getitem__)


def _share(name: str, tensor: Tensor, merge: Merge, shard: int, shards: int, usual: np.dtype) -> Tensor:
    """One shard's part of a tensor. `usual` is the type of the matrices."""
    if merge == "first":
        # The other shards' norms never learn. The original tells a norm by that, and would take copies for a sum.
        untrained = np.full(tensor.shape, 1 if name.endswith(".weight") else 0, tensor.dtype)
        return tensor if shard == 0 else _constant(tensor, untrained)
    if merge == "sum":
        whole = tensor.read().astype(np.float32)
        # Equal parts, as training leaves them, where dividing is exact. In the matrices' type, where that is.
        is_even = np.array_equal((whole / shards).astype(np.float64) * shards, whole)
        part = whole / shards if is_even else whole
        narrow = part.astype(usual)
        if np.array_equal(narrow.astype(np.float32), part):
            part = narrow
        return _constant(tensor, part if is_even or shard == 0 else np.zeros_like(part))
    size = tensor.shape[merge] // shards
    return tensor.sliced(merge, shard * size, (shard + 1) * size)


def _write_shards(export: Export, folders: list[Path], shares: dict[str, list[Tensor]]) -> None:
    """Writes all the shards together, so that a matrix is read once and not once for each."""
    leaves = {f"{name} of shard {shard}": leaf for name, own in shares.items() for shard, leaf in enumerate(own)}
    contents = zip(leaves.values(), export.chunks(leaves), strict=True)
    for folder in folders:
        folder.mkdir(parents=True)
    for number, places in enumerate(np.array_split(np.arange(len(shares)), FILES)):
        with contextlib.ExitStack() as stack:
            archives = [stack.enter_context(zipfile.ZipFile(folder / f"{number}.npz", "w")) for folder in folders]
            for member, archive in product(range(len(places)), archives):
                leaf, chunks = next(contents)
                dtype = export.type_of(leaf)
                header = {"descr": "<V2" if dtype.name == "bfloat16" else dtype.str, "fortran_order": False}
                with archive.open(f"arr_{member}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array_header_1_0(file, header | {"shape": leaf.shape})
                    file.writelines(chunk.view(np.uint8).data for chunk in chunks)
