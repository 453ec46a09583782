"""What would stop gpt-neo or mesh-transformer-jax even with a rewritten config, and the way past each thing."""

import itertools
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.checkpoints.formats import tf_bundle
from launcher.checkpoints.search import pointed_path
from launcher.checkpoints.source import is_dead_bucket
from launcher.config.gpt_neo import GPT2_DATASETS, dataset_ids
from launcher.legacy.mesh_tensorflow import Layout
from launcher.legacy.mesh_transformer_jax import Replicas
from launcher.legacy.planning import Planning
from launcher.util.commands import launch

_DATASET_CONFIGS = Path("configs/dataset_configs")  # gpt-neo looks from the folder that it is run in
_BUCKET_SCRIPTS = ("device_sample", "device_serve", "slim_model")


@dataclass(frozen=True)
class Obstacle:
    text: str
    is_certain: bool = True  # or else it depends on something that we cannot see


def find_obstacles(planning: Planning, command: str = "") -> list[Obstacle]:
    """`command` is the original tool's, if it is known."""
    if isinstance(planning.original, Layout):
        return [*_gpt_neo_weights(planning), *_gpt_neo_datasets(planning)]
    if isinstance(planning.original, Replicas):
        return list(_mtj_obstacles(planning, planning.original, command))
    return []


def _gpt_neo_weights(planning: Planning) -> Iterator[Obstacle]:
    preflight, folder = planning.preflight, planning.local_folder
    if folder is None:
        named = preflight.model.checkpoint or preflight.config.checkpoint or ""
        if "://" in named and not is_dead_bucket(named):
            yield Obstacle(f"{named} was not checked: gpt-neo predicts from random weights if it is empty", False)
        else:
            yield Obstacle("model_path holds no checkpoint, so gpt-neo would predict from random weights")
        return
    checkpoint = preflight.source.checkpoint
    if not checkpoint.name.endswith(tf_bundle.SUFFIX):
        yield Obstacle(f"gpt-neo cannot read {checkpoint}, so it would predict from random weights")
        return
    prefix, pointer = checkpoint.name.removesuffix(tf_bundle.SUFFIX), folder / "checkpoint"
    pointed = pointed_path(folder)
    if pointed is None or os.path.realpath(folder / pointed) != os.path.realpath(folder / prefix):
        line = shlex.quote(f'model_checkpoint_path: "{prefix}"')
        yield Obstacle(
            f"{pointer} does not name {prefix}, so gpt-neo would predict from other or random weights. Run:\n"
            f"  echo {line} > {shlex.quote(str(pointer))}"
        )


def _gpt_neo_datasets(planning: Planning) -> Iterator[Obstacle]:
    for name in dataset_ids(planning.preflight.config.fields):
        if name not in GPT2_DATASETS and not os.path.isfile(path := _DATASET_CONFIGS / f"{name}.json"):
            yield Obstacle(
                f"gpt-neo stops unless you have {path}. 'pile' is GPT-2's tokenizer", _DATASET_CONFIGS.is_dir()
            )


def _mtj_obstacles(planning: Planning, replicas: Replicas, command: str) -> Iterator[Obstacle]:
    preflight, shards = planning.preflight, planning.saved_shards
    named = preflight.config.checkpoint
    has_bucket = named is not None and not is_dead_bucket(named)
    if preflight.has_source and preflight.source.checkpoint.layout != "mtj":
        yield _conversion(planning, replicas, f"mesh-transformer-jax cannot read {preflight.source.checkpoint}")
    elif shards not in (None, replicas.cores_per_replica):
        reason = f"the checkpoint is cut into {shards} shards, but these devices need {replicas.cores_per_replica}"
        yield _conversion(planning, replicas, reason)
    if preflight.has_source or not has_bucket:
        place = named if has_bucket else "a bucket of yours, and set bucket and model_dir"
        yield Obstacle(
            f"device_sample.py reads only from a bucket, never from this machine: copy the checkpoint's folder, with "
            f"its meta.json, to {place}",
            not has_bucket and any(script in command for script in _BUCKET_SCRIPTS),
        )


def _conversion(planning: Planning, replicas: Replicas, reason: str) -> Obstacle:
    model, count = planning.preflight.model, replicas.cores_per_replica
    named = model.checkpoint or planning.preflight.config.checkpoint
    if not planning.preflight.has_source and (named is None or is_dead_bucket(named)):
        return Obstacle(f"{reason}. Give your copy with --checkpoint, to get the command that converts it")
    names = (f"mtj-{count}-shards{'' if number == 1 else f'-{number}'}" for number in itertools.count(1))
    output = next(name for name in names if not os.path.lexists(name))
    given = {"--config": model.config, "--checkpoint": model.checkpoint, "--step": model.step}
    words = [word for option, value in given.items() if value is not None for word in (option, value)]
    command = launch("convert", *words, "--to", "mtj", "--shards", count, "--output", output)
    return Obstacle(f"{reason}. Convert it as follows, and then use the config {output}/config.json\n  {command}")
