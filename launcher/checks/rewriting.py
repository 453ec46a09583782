"""Writes a config of gpt-neo or mesh-transformer-jax again, so that its own tool runs it on the planned devices."""

import logging
import os
import shlex
from pathlib import Path

from launcher.checkpoints.folders import PlainFolder
from launcher.checks.planning import Planning
from launcher.config.gpt_neo import GPT2_DATASETS, dataset_ids
from launcher.config.rewrite import with_values
from launcher.drafts import check_destination, drafted
from launcher.errors import DeviceError, InputError
from launcher.mesh.memory import format_bytes
from launcher.mesh.mesh_tensorflow import Layout
from launcher.mesh.mesh_transformer_jax import Replicas

log = logging.getLogger(__name__)


def check_output(planning: Planning, path: Path, overwrite: bool) -> None:
    config = planning.preflight.config
    if config.dialect not in ("gpt-neo", "mesh-transformer-jax"):
        raise InputError(f"{config.path} names no mesh, so there is nothing for --output to rewrite. Leave it out.")
    check_destination(path, overwrite, [config.path])


def write_config(planning: Planning, path: Path, overwrite: bool) -> tuple[str, str]:
    """The config's text before and after."""
    config, original = planning.preflight.config, planning.original
    assert original is not None
    if not original.fits:
        raise DeviceError(
            f"{config.dialect} itself needs {format_bytes(original.bytes_per_device)} on each device even at best, "
            "which these do not have, so nothing was written. Use more devices, or `launch predict`."
        )
    changes = _gpt_neo_changes(planning, original) if isinstance(original, Layout) else _mtj_changes(planning, original)
    with config.path.open("rb") as file:
        content = file.read()
    # The originals cannot read a byte-order mark.
    before = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    after = with_values(before, changes)
    with drafted(path, overwrite) as draft:
        draft.write_bytes(after.encode())
    log.info("wrote %s", path)
    return before, after


def _gpt_neo_changes(planning: Planning, layout: Layout) -> dict[str, object]:
    config = planning.preflight.config
    changes: dict[str, object] = {"mesh_shape": layout.mesh_shape, "layout": layout.layout}
    if planning.batch != config.batch:
        changes["predict_batch_size"] = planning.batch
    if (folder := _local_weights(planning)) and planning.preflight.source.checkpoint.name.endswith(".index"):
        changes["model_path"] = os.path.abspath(folder)
        prefix = planning.preflight.source.checkpoint.name.removesuffix(".index")
        pointer = folder / "checkpoint"
        accepted = tuple(f'model_checkpoint_path: "{name}"' for name in (prefix, folder.absolute() / prefix))
        if not (pointer.is_file() and pointer.read_text(errors="replace").startswith(accepted)):
            log.warning(
                "gpt-neo loads what %s names, and random weights if that is nothing. For this step: echo %s > %s",
                *(pointer, shlex.quote(accepted[0]), shlex.quote(str(pointer))),
            )
    else:
        log.warning("model_path was not checked: gpt-neo predicts from random weights if it holds no checkpoint")
    for unknown in (name for name in dataset_ids(config.fields) if name not in GPT2_DATASETS):
        log.warning(
            "gpt-neo stops unless you have configs/dataset_configs/%s.json. 'pile' is GPT-2's tokenizer", unknown
        )
    return changes


def _mtj_changes(planning: Planning, replicas: Replicas) -> dict[str, object]:
    changes: dict[str, object] = {"cores_per_replica": replicas.cores_per_replica, "tpu_size": replicas.tpu_size}
    if planning.batch != planning.preflight.config.batch:
        changes["per_replica_batch"] = planning.batch
    if advice := planning.reshard_advice():
        log.warning("%s", advice)
    return changes


def _local_weights(planning: Planning) -> Path | None:
    folder = planning.preflight.source.checkpoint.folder if planning.preflight.has_source else None
    return folder.path if isinstance(folder, PlainFolder) and isinstance(folder.path, Path) else None
