"""What the tool that a config was written for needs, to run on the planned devices."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.checkpoints.folders import PlainFolder
from launcher.config.mesh_transformer_jax import script_shard_counts
from launcher.devices.device import by_kind
from launcher.errors import DeviceError, InputError
from launcher.legacy.mesh_tensorflow import MtfLayout, derive_layout, device_name, objection
from launcher.legacy.mesh_transformer_jax import MtjMesh, derive_mtj_mesh
from launcher.legacy.verify import verify_layout
from launcher.preflight.planning import Planning
from launcher.preflight.stages import Preflight
from launcher.util.sizes import format_bytes


@dataclass(frozen=True)
class OriginalPlan:
    """The counterpart of our plan for gpt-neo or mesh-transformer-jax."""

    planning: Planning

    @property
    def preflight(self) -> Preflight:
        return self.planning.preflight

    @cached_property
    def mesh(self) -> MtfLayout | MtjMesh | None:
        """The original tool's mesh, or None if the config is neither tool's."""
        planning = self.planning
        plan = planning.best.plan
        footprint = plan.demand.footprint
        dialect = self.preflight.config.dialect
        if dialect == "gpt-neo":
            return derive_layout(footprint.spec, planning.batch, planning.devices, plan.mesh.size)
        if dialect == "mesh-transformer-jax":
            sampled = footprint.at_precision("bfloat16")  # it samples from 16-bit weights
            legal = script_shard_counts(footprint.spec)
            return derive_mtj_mesh(sampled, planning.batch, planning.devices, legal, self.saved_shards)
        return None

    @property
    def saved_shards(self) -> int | None:
        """The checkpoint's shard count: from its files, or failing that from the config."""
        if self.preflight.has_source and (on_disk := self.preflight.source.checkpoint.shard_count):
            return on_disk
        fields = self.preflight.config.fields
        return fields.integer("cores_per_replica") if fields.values.get("cores_per_replica") else None

    @property
    def local_folder(self) -> Path | None:
        """The folder of the weights, or None if they are not on this machine."""
        if not self.preflight.has_source:
            return None
        folder = self.preflight.source.checkpoint.folder
        if isinstance(folder, PlainFolder) and isinstance(folder.path, Path):
            return folder.path
        return None

    @cached_property
    def corrections(self) -> dict[str, object]:
        """The config's keys that disagree with the tensors, with the values that the original tool needs."""
        preflight = self.preflight
        corrections: dict[str, object] = {}
        if preflight.has_source and preflight.spec.vocab_size != preflight.config.spec.vocab_size:
            corrections["n_vocab"] = preflight.spec.vocab_size
        if isinstance(self.mesh, MtfLayout) and self._is_bfloat16 != self._says_bfloat16:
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

    def refusal(self) -> str | None:
        """The reason why no config would have the original tool run on these devices, or None."""
        mesh = self.mesh
        on_cpu = self.planning.devices[0].platform == "cpu"
        if isinstance(mesh, MtfLayout) and self._is_bfloat16 and on_cpu:
            return "gpt-neo cannot run bfloat16 weights on a CPU, where its TensorFlow has no kernels for them"
        if isinstance(mesh, MtjMesh) and len(by_kind(self.planning.devices)) > 1:
            return "mesh-transformer-jax puts every visible card in one mesh, and XLA refuses unlike ones"
        if mesh is None or mesh.fits:
            return None
        need = f"needs {format_bytes(mesh.bytes_per_device)} on each device even at best, which these do not have"
        if isinstance(mesh, MtfLayout):
            return f"gpt-neo itself {need}"
        lean = format_bytes(mesh.lean_bytes_per_device)
        return f"mesh-transformer-jax itself {need} (a script like its resharding_example.py would need {lean})"

    def require_runs(self) -> None:
        if refusal := self.refusal():
            raise DeviceError(f"{refusal}. Use other devices, or `launch predict`.")

    def own_mesh_objection(self) -> str | None:
        """The reason why gpt-neo would fail on these devices with the config's own mesh, or None."""
        config = self.preflight.config
        values = config.fields.values
        names = [device_name(device) for device in self.planning.devices]
        return objection(self.preflight.early_spec, config.batch, values.get("mesh_shape"), values.get("layout"), names)

    def facts(self) -> dict[str, Any]:
        """The original tool's mesh and estimates, by their keys in JSON."""
        mesh = self.mesh
        if mesh is None:
            return {}
        facts: dict[str, Any] = {}
        if isinstance(mesh, MtfLayout):
            facts["mesh_shape"] = mesh.mesh_shape
            facts["layout"] = mesh.layout
            if mesh.gpu_ids is not None:
                facts["gpu_ids"] = list(mesh.gpu_ids)
            facts["original_bytes_per_device"] = mesh.bytes_per_device
        else:
            facts["cores_per_replica"] = mesh.cores_per_replica
            facts["tpu_size"] = mesh.tpu_size
            facts["original_bytes_per_device"] = mesh.bytes_per_device
            facts["lean_bytes_per_device"] = mesh.lean_bytes_per_device
        facts["original_fits"] = self.refusal() is None
        return facts

    def verify(self) -> str:
        """Has Mesh TensorFlow run the layout, and returns the line that says so."""
        if not isinstance(self.mesh, MtfLayout):
            raise InputError(f"--verify tests a gpt-neo layout, but {self.preflight.config.path} is not gpt-neo's.")
        return verify_layout(self.preflight.early_spec, self.planning.batch, self.mesh)
