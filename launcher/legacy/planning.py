"""A plan for devices that need not be here, and what the config's own tool needs to run on them."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.checkpoints.folders import PlainFolder
from launcher.config.mesh_transformer_jax import script_shard_counts
from launcher.devices.catalogue import named_hardware
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gate import admit
from launcher.errors import DeviceError, InputError
from launcher.legacy.mesh_tensorflow import Layout, derive_layout, device_name, objection
from launcher.legacy.mesh_transformer_jax import Replicas, derive_replicas
from launcher.legacy.verify import verify_layout
from launcher.mesh.fit import does_not_fit
from launcher.mesh.planner import Candidate, rank_meshes
from launcher.mesh.shapes import Work
from launcher.preflight.stages import Preflight
from launcher.util.sizes import format_bytes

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
                script_shard_counts(footprint.spec),
                self.saved_shards,
            )
        return None

    @property
    def saved_shards(self) -> int | None:
        if self.preflight.has_source and (on_disk := self.preflight.source.checkpoint.shard_count):
            return on_disk
        fields = self.preflight.config.fields
        return fields.integer("cores_per_replica") if fields.values.get("cores_per_replica") else None

    @property
    def local_folder(self) -> Path | None:
        """Of the weights, if they are on this machine."""
        folder = self.preflight.source.checkpoint.folder if self.preflight.has_source else None
        return folder.path if isinstance(folder, PlainFolder) and isinstance(folder.path, Path) else None

    @cached_property
    def corrections(self) -> dict[str, object]:
        """Keys whose values the original tool needs to be the tensors' own. We take them from the tensors anyway."""
        preflight, corrections = self.preflight, dict[str, object]()
        if preflight.has_source and preflight.spec.vocab_size != preflight.config.spec.vocab_size:
            corrections["n_vocab"] = preflight.spec.vocab_size
        if isinstance(self.original, Layout) and self._is_bfloat16 != self._says_bfloat16:
            corrections["precision"] = "float32" if self._says_bfloat16 else "bfloat16"
        return corrections

    @property
    def _is_bfloat16(self) -> bool:
        if self.preflight.has_source:
            return self.preflight.tensors["embedding.weight"].dtype.name == "bfloat16"
        return self._says_bfloat16

    @property
    def _says_bfloat16(self) -> bool:
        return self.preflight.config.fields.values.get("precision") == "bfloat16"

    def original_refusal(self) -> str | None:
        """Why no config would have the original tool run on these devices."""
        original = self.original
        if isinstance(original, Layout) and self._is_bfloat16 and self.devices[0].platform == "cpu":
            return "gpt-neo cannot run bfloat16 weights on a CPU, where its TensorFlow has no kernels for them"
        if original is None or original.fits:
            return None
        need = f"needs {format_bytes(original.bytes_per_device)} on each device even at best, which these do not have"
        if isinstance(original, Layout):
            return f"gpt-neo itself {need}"
        lean = format_bytes(original.lean_bytes_per_device)
        return f"mesh-transformer-jax itself {need} (a script like its resharding_example.py would need {lean})"

    def require_original_runs(self) -> None:
        if refusal := self.original_refusal():
            raise DeviceError(f"{refusal}. Use other devices, or `launch predict`.")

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
            "speculation_bytes": plan.draft_model_bytes,
            "host_bytes_while_loading": plan.demand.footprint.host_peak_while_loading(),
            "step_seconds": best.step.total,
        }
        if original is not None:
            own = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(original).items()}
            facts |= {
                f"original_{key}" if key in facts else key: value for key, value in own.items() if value is not None
            }
            facts["original_fits"] = self.original_refusal() is None
        return facts

    def require_fit(self) -> None:
        if self.candidates[0].shortfall:
            raise does_not_fit(self.candidates[0], self.devices)

    def verify(self) -> str:
        if not isinstance(self.original, Layout):
            raise InputError(f"--verify tests a gpt-neo layout, but {self.preflight.config.path} is not gpt-neo's.")
        return verify_layout(self.preflight.early_spec, self.batch, self.original)
