"""What would stop gpt-neo or mesh-transformer-jax even with a rewritten config, and the way past each thing."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.formats import tf_bundle
from launcher.checkpoints.formats.tf_names import pointed_path
from launcher.checkpoints.source import is_dead_bucket
from launcher.config.gpt_neo import GPT2_DATASETS, dataset_ids
from launcher.legacy.mesh_tensorflow import MtfLayout
from launcher.legacy.mesh_transformer_jax import MtjMesh
from launcher.legacy.original_plan import OriginalPlan
from launcher.util.commands import launch

_DATASET_CONFIGS = Path("configs/dataset_configs")  # gpt-neo looks from the folder that it is run in
_BUCKET_SCRIPTS = ("device_sample", "device_serve", "slim_model")


@dataclass(frozen=True)
class Obstacle:
    text: str
    is_certain: bool = True  # or else it depends on something that we cannot see


def find_obstacles(original: OriginalPlan, command: str = "") -> list[Obstacle]:
    """The obstacles in the original tool's way. `command` is its command line, if that is known."""
    if original.mesh is not None and (adapter := original.preflight.adapter):
        return [Obstacle(f"the original tool applies no adapter, so it would run without the one in {adapter}")]
    if isinstance(original.mesh, MtfLayout):
        return [*_gpt_neo_weights(original), *_gpt_neo_datasets(original)]
    if isinstance(original.mesh, MtjMesh):
        return list(_mtj_obstacles(original, original.mesh, command))
    return []


def _gpt_neo_weights(original: OriginalPlan) -> Iterator[Obstacle]:
    preflight = original.preflight
    folder = original.local_folder
    if folder is None:
        named = preflight.model.checkpoint or preflight.config.checkpoint or ""
        if "://" in named and not is_dead_bucket(named):
            text = f"{without_secrets(named)} was not checked: gpt-neo predicts from random weights if it is empty"
            yield Obstacle(text, is_certain=False)
        else:
            yield Obstacle("model_path holds no checkpoint, so gpt-neo would predict from random weights")
        return
    checkpoint = preflight.source.checkpoint
    if not checkpoint.name.endswith(tf_bundle.SUFFIX):
        yield Obstacle(f"gpt-neo cannot read {checkpoint}, so it would predict from random weights")
        return
    prefix = checkpoint.name.removesuffix(tf_bundle.SUFFIX)
    pointer = folder / "checkpoint"
    pointed = pointed_path(folder)
    if pointed is None or os.path.realpath(folder / pointed) != os.path.realpath(folder / prefix):
        line = shlex.quote(f'model_checkpoint_path: "{prefix}"')
        yield Obstacle(
            f"{pointer} does not name {prefix}, so gpt-neo would predict from other or random weights. Run:\n"
            f"  echo {line} > {shlex.quote(str(pointer))}"
        )


def _gpt_neo_datasets(original: OriginalPlan) -> Iterator[Obstacle]:
    for name in dataset_ids(original.preflight.config.fields):
        path = _DATASET_CONFIGS / f"{name}.json"
        if name not in GPT2_DATASETS and not os.path.isfile(path):
            text = f"gpt-neo stops unless you have {path}. 'pile' is GPT-2's tokenizer"
            yield Obstacle(text, is_certain=_DATASET_CONFIGS.is_dir())


def _mtj_obstacles(original: OriginalPlan, mesh: MtjMesh, command: str) -> Iterator[Obstacle]:
    preflight = original.preflight
    shards = original.saved_shards
    named = preflight.config.checkpoint
    has_bucket = named is not None and not is_dead_bucket(named)
    if preflight.has_source and preflight.source.checkpoint.shard_count is None:
        yield _conversion(original, mesh, f"mesh-transformer-jax cannot read {preflight.source.checkpoint}")
    elif shards not in (None, mesh.cores_per_replica):
        reason = f"the checkpoint is cut into {shards} shards, but these devices need {mesh.cores_per_replica}"
        yield _conversion(original, mesh, reason)
    if preflight.has_source or not has_bucket:
        place = named if has_bucket else "a bucket of yours, and set bucket and model_dir"
        yield Obstacle(
            f"device_sample.py reads only from a bucket, never from this machine: copy the checkpoint's folder, with "
            f"its meta.json, to {place}",
            is_certain=not has_bucket and any(script in command for script in _BUCKET_SCRIPTS),
        )


def _conversion(original: OriginalPlan, mesh: MtjMesh, reason: str) -> Obstacle:
    """An obstacle that `launch convert` removes, with the command to run."""
    model = original.preflight.model
    count = mesh.cores_per_replica
    named = model.checkpoint or original.preflight.config.checkpoint
    if not original.preflight.has_source and (named is None or is_dead_bucket(named)):
        return Obstacle(f"{reason}. Give your copy with --checkpoint, to get the command that converts it")
    output = _unused_name(f"mtj-{count}-shards")
    words: list[object] = ["--config", without_secrets(model.config)]
    if model.checkpoint is not None:
        words += ["--checkpoint", without_secrets(model.checkpoint)]
    if model.step is not None:
        words += ["--step", model.step]
    command = launch("convert", *words, "--to", "mtj", "--shards", count, "--output", output)
    return Obstacle(f"{reason}. Convert it as follows, and then use the config {output}/config.json\n  {command}")


def _unused_name(stem: str) -> str:
    """The first of STEM, STEM-2, STEM-3, ... that the working folder lacks."""
    name = stem
    number = 1
    while os.path.lexists(name):
        number += 1
        name = f"{stem}-{number}"
    return name
