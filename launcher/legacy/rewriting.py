"""Writes a config of gpt-neo or mesh-transformer-jax again, so that its own tool runs it on the planned devices."""

import codecs
import logging
import os
from pathlib import Path

from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.formats import tf_bundle
from launcher.errors import InputError
from launcher.legacy.json_edit import with_values
from launcher.legacy.mesh_tensorflow import MtfLayout
from launcher.legacy.mesh_transformer_jax import MtjMesh
from launcher.legacy.original_plan import OriginalPlan
from launcher.preflight.model_files import refuse_model_file
from launcher.util.atomic_write import atomic_write, check_destination

log = logging.getLogger(__name__)


def check_output(original: OriginalPlan, path: Path, overwrite: bool) -> None:
    config = original.preflight.config
    if config.dialect not in ("gpt-neo", "mesh-transformer-jax"):
        raise InputError(f"{config.path} names no mesh, so there is nothing for --output to rewrite. Leave it out.")
    if path.is_dir():
        raise InputError(f"--output {path} is a folder. Name a file.")
    refuse_model_file(path, original.preflight)
    check_destination(path, overwrite, ())


def write_config(original: OriginalPlan, path: Path, overwrite: bool) -> tuple[str, str]:
    """Writes the changed config, and returns its text before and after."""
    mesh = original.mesh
    assert mesh is not None
    changes = _gpt_neo_changes(original, mesh) if isinstance(mesh, MtfLayout) else _mtj_changes(original, mesh)
    with original.preflight.config.path.open("rb") as file:
        content = file.read()
    # The originals cannot read a byte-order mark.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    before = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    after = with_values(before, changes | original.corrections)
    with atomic_write(path, overwrite) as temporary:
        temporary.write_bytes(after.encode())
    log.info("wrote %s", path)
    return before, after


def _gpt_neo_changes(original: OriginalPlan, layout: MtfLayout) -> dict[str, object]:
    preflight = original.preflight
    changes: dict[str, object] = {"mesh_shape": layout.mesh_shape, "layout": layout.layout}
    if original.planning.batch != preflight.config.batch:
        changes["predict_batch_size"] = original.planning.batch
    if original.local_folder and preflight.source.checkpoint.name.endswith(tf_bundle.SUFFIX):
        changes["model_path"] = os.path.abspath(original.local_folder)
    elif "://" in (preflight.model.checkpoint or ""):
        changes["model_path"] = without_secrets(preflight.model.checkpoint or "")
    return changes


def _mtj_changes(original: OriginalPlan, mesh: MtjMesh) -> dict[str, object]:
    changes: dict[str, object] = {"cores_per_replica": mesh.cores_per_replica, "tpu_size": mesh.tpu_size}
    if original.planning.batch != original.preflight.config.batch:
        changes["per_replica_batch"] = original.planning.batch
    return changes
