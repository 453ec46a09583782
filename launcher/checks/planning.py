"""A plan for devices that need not be here, and what the config's own tool needs to run on them."""

import logging
import os
import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.checkpoints.folders import PlainFolder
from launcher.checks.fit import does_not_fit
from launcher.checks.gate import admit
from launcher.checks.mtf_verify import verify_layout
from launcher.checks.preflight import Preflight
from launcher.config.gpt_neo import GPT2_DATASETS, dataset_ids
from launcher.config.mesh_transformer_jax import legal_shard_counts
from launcher.config.rewrite import with_values
from launcher.devices.catalogue import named_hardware
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.drafts import check_destination, drafted
from launcher.errors import DeviceError, InputError
from launcher.mesh.memory import format_bytes
from launcher.mesh.mesh_tensorflow import Layout, derive_layout, device_name, objection
from launcher.mesh.mesh_transformer_jax import Replicas, derive_replicas
from launcher.mesh.planner import Candidate, rank_meshes
from launcher.mesh.shapes import Work

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planning:
    preflight: Preflight

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        if elsewhere := named_hardware(self.preflight.run.devices):
            return elsewhere
        admission = admit(Host(), DeviceRequest.parse(self.preflight.run.devices), to_run=False)
        for notice in admission.notices:
            log.warning("%s", notice)
        return admission.devices

    @property
    def batch(self) -> int:
        return self.preflight.run.batch or self.preflight.config.batch

    @cached_property
    def candidates(self) -> list[Candidate]:
        demand = self.preflight.demand(Work(self.batch, self.preflight.context), fetch=False)
        return rank_meshes(replace(demand, batch=self.batch, whole_batch=True), self.devices)

    @cached_property
    def original(self) -> Layout | Replicas | None:
        """The mesh for the tool that the config was written for."""
        plan, dialect = self.candidates[0].plan, self.preflight.config.dialect
        footprint = plan.demand.footprint
        if dialect == "gpt-neo":
            return derive_layout(footprint.spec, self.batch, self.devices, plan.mesh.size)
        if dialect == "mesh-transformer-jax":  # which samples from 16-bit weights
            return derive_replicas(
                footprint.at_precision("bfloat16"),
                self.batch,
                self.devices,
                legal_shard_counts(footprint.spec),
                self.saved_shards,
            )
        return None

    @property
    def saved_shards(self) -> int | None:
        if self.preflight.has_source and (on_disk := self.preflight.source.checkpoint.shard_count):
            return on_disk
        fields = self.preflight.config.fields
        return fields.integer("cores_per_replica") if fields.values.get("cores_per_replica") else None

    def own_mesh_objection(self) -> str | None:
        config, values = self.preflight.config, self.preflight.config.fields.values
        names = list(map(device_name, self.devices))
        return objection(self.preflight.early_spec, config.batch, values.get("mesh_shape"), values.get("layout"), names)

    def facts(self) -> dict[str, Any]:
        best, original = self.candidates[0], self.original
        plan = best.plan
        facts = {
            "mesh": vars(plan.mesh),
            "devices_used": plan.mesh.size,
            "device_ids": [device.index for device in plan.devices],
            "fits": not best.shortfall,
            "bytes_per_device": best.memory.total,
            "memory": vars(best.memory),
            "speculation_bytes": plan.sketch_bytes,
            "host_bytes_while_loading": plan.demand.footprint.host_peak_while_loading(),
            "step_seconds": best.step.total,
        }
        if original is not None:
            own = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(original).items()}
            facts |= {
                f"original_{key}" if key in facts else key: value for key, value in own.items() if value is not None
            }
        return facts

    def require_fit(self) -> None:
        if self.candidates[0].shortfall:
            raise does_not_fit(self.candidates[0], self.devices)

    def verify(self) -> str:
        if not isinstance(self.original, Layout):
            raise InputError(f"--verify tests a gpt-neo layout, but {self.preflight.config.path} is not gpt-neo's.")
        return verify_layout(self.preflight.early_spec, self.batch, self.original)

    def check_output(self, path: Path, overwrite: bool) -> None:
        config = self.preflight.config
        if config.dialect not in ("gpt-neo", "mesh-transformer-jax"):
            raise InputError(f"{config.path} names no mesh, so there is nothing for --output to rewrite. Leave it out.")
        check_destination(path, overwrite, [config.path])

    def write(self, path: Path, overwrite: bool) -> tuple[str, str]:
        """The config's text before and after."""
        config, original = self.preflight.config, self.original
        assert original is not None
        if not original.fits:
            raise DeviceError(
                f"{config.dialect} itself needs {format_bytes(original.bytes_per_device)} on each device even at best, "
                "which these do not have, so nothing was written. Use more devices, or `launch predict`."
            )
        changes = self._gpt_neo_changes(original) if isinstance(original, Layout) else self._mtj_changes(original)
        with config.path.open("rb") as file:
            content = file.read()
        # The originals cannot read a byte-order mark.
        before = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        after = with_values(before, changes)
        with drafted(path, overwrite) as draft:
            draft.write_bytes(after.encode())
        log.info("wrote %s", path)
        return before, after

    def _gpt_neo_changes(self, layout: Layout) -> dict[str, object]:
        config = self.preflight.config
        changes: dict[str, object] = {"mesh_shape": layout.mesh_shape, "layout": layout.layout}
        if self.batch != config.batch:
            changes["predict_batch_size"] = self.batch
        if (folder := self._local_weights()) and self.preflight.source.checkpoint.name.endswith(".index"):
            changes["model_path"] = os.path.abspath(folder)
            prefix = self.preflight.source.checkpoint.name.removesuffix(".index")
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

    def _mtj_changes(self, replicas: Replicas) -> dict[str, object]:
        changes: dict[str, object] = {"cores_per_replica": replicas.cores_per_replica, "tpu_size": replicas.tpu_size}
        if self.batch != self.preflight.config.batch:
            changes["per_replica_batch"] = self.batch
        if advice := self.reshard_advice():
            log.warning("%s", advice)
        return changes

    def reshard_advice(self) -> str | None:
        if not isinstance(self.original, Replicas) or self.original.cores_per_replica == self.saved_shards:
            return None
        return (
            f"the checkpoint is cut into {self.saved_shards or 'another number of'} shards, so mesh-transformer-jax "
            f"needs it cut again: launch convert --to mtj --shards {self.original.cores_per_replica}"
        )

    def _local_weights(self) -> Path | None:
        folder = self.preflight.source.checkpoint.folder if self.preflight.has_source else None
        return folder.path if isinstance(folder, PlainFolder) and isinstance(folder.path, Path) else None
