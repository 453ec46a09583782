"""From a plan and a checkpoint's tensors to a model on the devices. Integers are calibrated once, and then cached."""

import gc
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jax.sharding import Mesh

from launcher.checkpoints.tensor import Tensor
from launcher.engine.calibration import input_statistics, write_texts
from launcher.engine.executor import Executor
from launcher.engine.model import Model
from launcher.loader.matrices import Statistics
from launcher.loader.placement import Placement
from launcher.loader.rounded_cache import Loaded, RoundedCache
from launcher.loader.weights import WeightLoader
from launcher.mesh.calibration import CalibrationSize
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.model.kernels import Kernels
from launcher.model.transformer import Transformer
from launcher.runtime.device_mesh import device_mesh
from launcher.runtime.kernels import choose_kernels
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingDefaults
from launcher.tokenizer.vocabulary import Vocabulary
from launcher.util.progress import Progress, silently

log = logging.getLogger(__name__)

_CALIBRATION_MARGIN = 1.1  # on a shared card, JAX is given little more than the plan needs


@dataclass(frozen=True)
class ModelLoader:
    """Every process of a run must make the same calls."""

    plan: Plan
    devices: list[Any]  # JAX's own objects for the plan's
    tensors: Mapping[str, Tensor]
    vocabulary: Vocabulary
    group: ProcessGroup
    progress: Progress = silently

    def plain(self, stage: str = "loading", statistics: Statistics | None = None) -> Loaded:
        """The checkpoint's weights. Without statistics, integers are the nearest ones."""
        loader = self._weight_loader(statistics)
        with self.progress(stage) as report:
            return loader.load(report), loader.bytes_by_type

    def calibrated(self) -> Loaded:
        """The checkpoint's weights as integers, rounded by their inputs' statistics. It reads the floats twice."""
        from threadpoolctl import threadpool_limits

        # BLAS's own threads would spin against ours, and their number could change a last bit.
        with threadpool_limits(1, "blas"):
            statistics = self._statistics()
            gc.collect()  # the rough model is in a cycle with its programs, and two models may not fit
            return self.plain("rounding", statistics)

    def cached(self, identity: str | None) -> Loaded:
        """As `calibrated`, but from the cache if it has the weights that this identity stands for."""
        cache = RoundedCache(identity, self._precision, Placement(self.mesh), self._kernels(), self.group)
        return cache.load_or_round(self.calibrated, self.progress)

    def model(self, loaded: Loaded, defaults: SamplingDefaults) -> Model:
        weights, bytes_by_type = loaded
        transformer = Transformer(self.plan.demand.footprint.spec, self._kernels())
        executor = Executor(transformer, weights, self.mesh, self.vocabulary.real_size)
        return Model(executor, self.plan, self.vocabulary, defaults, bytes_by_type.total(), self.group)

    def _statistics(self) -> Statistics:
        """The inputs' statistics, from a model that is rounded to the nearest. The floats need never fit in memory."""
        size = CalibrationSize.of(self.plan.demand.footprint.spec, self.plan.mesh.model)
        log.info("calibrating %s on %d tokens that the model writes", self._precision, size.texts * size.text_tokens)
        loader = self._weight_loader(None)
        with self.progress("loading") as report:
            loaded = loader.load(report), loader.bytes_by_type
        untokenized = replace(self.vocabulary, tokenizer=None)
        rough = replace(self, plan=self._calibration_plan(size), vocabulary=untokenized)
        defaults = SamplingDefaults()  # the checkpoint's own sampling options must not shape the text
        with self.progress("writing text") as report:
            texts = write_texts(rough.model(loaded, defaults), size, report)
        gc.collect()  # likewise its cache
        with self.progress("measuring inputs") as report:
            return input_statistics(rough.model(loaded, defaults), loader.names, texts, size, report)

    def _calibration_plan(self, size: CalibrationSize) -> Plan:
        """The plan without the user's limits on the batch and context, in little more memory than the user's work."""
        plan = self.plan
        context = plan.demand.footprint.spec.virtual_tokens + size.text_tokens
        demand = replace(plan.demand, work=Work(size.texts, context), context=context, batch=None, whole_batch=False)
        least = replace(plan, demand=demand).largest_need(Work(1, context))
        wanted = _CALIBRATION_MARGIN * max(least, plan.largest_need(plan.demand.work))
        return replace(plan, demand=demand, budget=min(plan.budget, int(wanted)))

    @cached_property
    def mesh(self) -> Mesh:
        return device_mesh(self.devices, self.plan.mesh)

    @property
    def _precision(self) -> str:
        return self.plan.demand.footprint.precision

    def _kernels(self) -> Kernels:
        """New ones each time, since they keep the last slab of the weights that they packed."""
        kernels = choose_kernels(self.mesh.local_devices[0], self._precision)
        RUNTIME.close_before_exit()
        return kernels

    def _weight_loader(self, statistics: Statistics | None) -> WeightLoader:
        spec = self.plan.demand.footprint.spec
        placement = Placement(self.mesh)
        return WeightLoader(spec, self.tensors, self._precision, placement, self._kernels(), self.group, statistics)
