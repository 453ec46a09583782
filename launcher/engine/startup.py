"""From checked options to a loaded model. Importing this module does not import JAX."""

import logging
import socket
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from launcher.checkpoints.identity import files_digest, values_digest
from launcher.devices.device import Device, summarize
from launcher.errors import InputError, Option, Part, brief
from launcher.mesh.fit import fitting_plan
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.preflight.admission import on_free_devices, plan_run
from launcher.preflight.stages import Preflight
from launcher.runtime.devices import start_devices
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup
from launcher.util.cache import fingerprint
from launcher.util.progress import Progress, silently
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.engine.model import Model

log = logging.getLogger(__name__)

_OR_ALONE: tuple[Part, ...] = ("or add ", Option("processes", 1), " to run each alone.")


def start_model(
    preflight: Preflight,
    work: Work | None = None,
    identity: object = None,
    progress: Progress = silently,
    options: Mapping[str, Any] | None = None,
) -> "Model":
    """`identity` stands for the work itself, which the processes of one run must share.

    `options` are the user's for generating, so that the run can say which of the model's own it takes.
    """
    plan, devices, group = start_run(preflight, work, identity, options)
    return _load_model(preflight, plan, devices, group, progress)


def start_models(
    preflight: Preflight, precisions: list[str], work: Work, identity: object, progress: Progress
) -> list["Model"]:
    """The model at each precision, on one mesh. The preflight's footprint must count them all."""
    plan, devices, group = start_run(preflight, work, identity)
    models = []
    for precision in precisions:
        footprint = plan.demand.footprint.at_precision(precision)
        own = replace(plan, demand=replace(plan.demand, footprint=footprint))
        if precision != preflight.run.precision:
            _check_numbers(own, devices, group)
        model = _load_model(preflight, own, devices, group, progress)
        model.plan = plan  # the one that has room for all
        models.append(model)
    return models


def start_run(
    preflight: Preflight, work: Work | None = None, identity: object = None, options: Mapping[str, Any] | None = None
) -> tuple[Plan, list[Any], ProcessGroup]:
    """Plans a run and starts JAX. It gives the plan, JAX's own objects for its devices, and the run's processes."""
    group = ProcessGroup.of(preflight.run)
    if group.cluster:
        plan, devices = _plan_together(preflight, group, work, identity)
        _announce(preflight, plan, options or {})
    else:
        plan = plan_run(preflight, work)
        _announce(preflight, plan, options or {})
        devices = start_devices(plan.devices, plan.largest_need(work or Work(10**6, preflight.context, True)), group)
    _check_numbers(plan, devices, group)
    return plan, devices, group


def _check_numbers(plan: Plan, devices: list[Any], group: ProcessGroup) -> None:
    if plan.platform != "cpu":
        from launcher.engine.numerics.first_use import require_right_numbers

        require_right_numbers(plan, devices, group)


def _load_model(
    preflight: Preflight, plan: Plan, devices: list[Any], group: ProcessGroup, progress: Progress
) -> "Model":
    """`devices` are JAX's own objects for the plan's."""
    started = time.perf_counter()
    from launcher.engine.loading import ModelLoader

    footprint = plan.demand.footprint
    loader = ModelLoader(plan, devices, preflight.tensors, preflight.vocabulary, group, progress)
    with RUNTIME.in_use():
        loaded = loader.cached(preflight.weights_identity()) if footprint.is_integer else loader.plain()
        model = loader.model(loaded, preflight.sampling_defaults)
    _, bytes_by_type = loaded
    stored = ", ".join(f"{format_bytes(count)} as {name}" for name, count in bytes_by_type.most_common())
    change = "unchanged" if footprint.precision == "auto" else "rounded"
    arithmetic = "" if footprint.is_integer else f"; {model.executor.kernels.operand_type} arithmetic"
    log.info("precision: %s (weights %s, %s%s)", footprint.precision, change, stored, arithmetic)
    log.info("loaded in %.1f s", time.perf_counter() - started)
    return model


def _announce(preflight: Preflight, plan: Plan, options: Mapping[str, Any]) -> None:
    spec = preflight.spec
    log.info("model: %s, %d layers of width %d, from %s", spec.family, spec.layers, spec.width, preflight.source)
    if advice := preflight.precision_advice:
        log.warning("%s", advice)
    own = preflight.generation_config
    taken = preflight.sampling_defaults.taken(options)
    if own.end_tokens and not own.is_derived:
        taken["end tokens"] = list(preflight.vocabulary.end_tokens)
    if taken:
        log.warning("from %s: %s", own.path, ", ".join(f"{name} {brief(value)}" for name, value in taken.items()))
    log.info("devices: %s (%s)", plan.platform, summarize(plan.devices))
    log.info("mesh: %s", plan.mesh)


def _plan_together(
    preflight: Preflight, group: ProcessGroup, work: Work | None, identity: object
) -> tuple[Plan, list[Any]]:
    """Each process tells the others its devices, and all reach the same plan."""
    demand = preflight.demand(work or preflight.full_batch, fetch=True)
    found = on_free_devices(preflight, lambda _, devices: devices)
    started = start_devices(found, None, group)

    import jax

    by_index = {device.index: device for device in found}
    own = found if len(found) == len(started) else [by_index[each.local_hardware_id] for each in started]
    run = preflight.run.precision, demand.mesh, demand.batch, demand.context
    vocabulary = preflight.vocabulary
    model = preflight.spec, vocabulary.real_size, vocabulary.end_tokens, preflight.sampling_defaults
    job = fingerprint(model, run, demand.work, identity, found[0].backend)
    told = group.gather({
        "host": socket.gethostname(),
        "devices": [asdict(replace(device, index=each.id)) for device, each in zip(own, started, strict=True)],
        "job": job,
    })  # fmt: skip
    if odd := [number for number, each in enumerate(told) if each["job"] != told[0]["job"]]:
        raise InputError(
            f"process {odd[0]} has another model, other options or other prompts than process 0. Give all the same, ",
            *_OR_ALONE,
        )
    _require_same_weights(preflight, group)
    hosts = list(dict.fromkeys(each["host"] for each in told))
    devices = [Device(**device | {"host": hosts.index(each["host"])}) for each in told for device in each["devices"]]
    plan = fitting_plan(demand, devices, every_device=True).plan
    by_id = {each.id: each for each in jax.devices(found[0].backend)}
    return plan, [by_id[device.index] for device in plan.devices]


def _require_same_weights(preflight: Preflight, group: ProcessGroup) -> None:
    """Each process loads only its own slices, so with other weights they would run a mix."""
    if len(set(group.gather(files_digest(preflight.source)))) == 1:
        return
    log.info("comparing the processes' copies of the weights")
    digests = group.gather(values_digest(*preflight.base, preflight.source.adapter))
    if odd := [number for number, digest in enumerate(digests) if digest != digests[0]]:
        raise InputError(
            f"process {odd[0]} has other weights than process 0. Give all the same checkpoint, ", *_OR_ALONE
        )
