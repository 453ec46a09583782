"""From a checked plan to a loaded model. Importing this module does not import JAX."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from launcher.checks.preflight import Preflight
from launcher.devices.device import summarize
from launcher.engine.runtime import choose_kernels, start_mesh
from launcher.mesh.memory import format_bytes
from launcher.mesh.planner import Plan

if TYPE_CHECKING:
    from launcher.engine.model import Model

log = logging.getLogger(__name__)


def start_model(preflight: Preflight, plan: Plan, on_progress: Callable[[float], None] = lambda _: None) -> "Model":
    spec, started = plan.spec, time.perf_counter()
    log.info(
        "model: %s, %d layers of width %d, from %s", spec.family, spec.layers, spec.width, preflight.source.checkpoint
    )
    log.info("devices: %s (%s)", plan.devices[0].platform, summarize(plan.devices))
    log.info("mesh: %s", plan.mesh)
    mesh = start_mesh(plan)

    from launcher.engine.loading import WeightLoader
    from launcher.engine.model import Model
    from launcher.engine.programs import Programs
    from launcher.model.transformer import Transformer

    kernels = choose_kernels(plan)
    loader = WeightLoader(spec, preflight.tensors, mesh, kernels, on_progress)
    programs = Programs(Transformer(spec, kernels), loader.load(), mesh, preflight.vocabulary.real_size)
    stored = ", ".join(f"{format_bytes(count)} as {name}" for name, count in loader.bytes_by_type.most_common())
    log.info("precision: auto (weights unchanged, %s; float32 arithmetic)", stored)
    log.info("loaded in %.1f s", time.perf_counter() - started)
    return Model(programs, plan, preflight.vocabulary, loader.bytes_by_type.total())
