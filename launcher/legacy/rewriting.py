"""Writes a config of gpt-neo or mesh-transformer-jax again, so that its own tool runs it on the planned devices."""

import logging
import os
from pathlib import Path

from launcher.checkpoints.formats import tf_bundle
from launcher.errors import InputError
from launcher.legacy.json_edit import with_values
from launcher.legacy.mesh_tensorflow import Layout
from launcher.legacy.mesh_transformer_jax import Replicas
from launcher.legacy.planning import Planning
from launcher.preflight.model_files import refuse_model_file
from launcher.util.atomic_write import atomic_write, check_destination

log = logging.getLogger(__name__)


def check_output(planning: Planning, path: Path, overwrite: bool) -> None:
    config = planning.preflight.config
    if config.dialect not in ("gpt-neo", "mesh-transformer-jax"):
        raise InputError(f"{config.path} names no mesh, so there is nothing for --output to rewrite. Leave it out.")
    if path.is_dir():
        raise InputError(f"--output {path} is a folder. Name a file.")
    refuse_model_file(path, planning.preflight)
    check_destination(path, overwrite, ())


def write_config(planning: Planning, path: Path, overwrite: bool) -> tuple[str, str]:
    """The config's text before and after."""
    config, original = planning.preflight.config, planning.original
    assert original is not None
    changes = _gpt_neo_changes(planning, original) if isinstance(original, Layout) else _mtj_changes(planning, original)
    with config.path.open("rb") as file:
        content = file.read()
    # The originals cannot read a byte-order mark.
    before = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    after = with_values(before, changes | planning.corrections)
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(after.encode())
    log.info("wrote %s", path)
    return before, after


def _gpt_neo_changes(planning: Planning, layout: Layout) -> dict[str, object]:
    preflight = planning.preflight
    changes: dict[str, object] = {"mesh_shape": layout.mesh_shape, "layout": layout.layout}
    if planning.batch != preflight.config.batch:
        changes["predict_batch_size"] = planning.batch
    if planning.local_folder and preflight.source.checkpoint.name.endswith(tf_bundle.SUFFIX):
        changes["model_path"] = os.path.abspath(planning.local_folder)
    elif "://" in (preflight.model.checkpoint or ""):
        changes["model_path"] = preflight.model.checkpoint
    return changes


def _mtj_changes(planning: Planning, replicas: Replicas) -> dict[str, object]:
    changes: dict[str, object] = {"cores_per_replica": replicas.cores_per_replica, "tpu_size": replicas.tpu_size}
    if planning.batch != planning.preflight.config.batch:
        changes["per_replica_batch"] = planning.batch
    return changes
