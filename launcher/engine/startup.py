"""From checked options to a loaded model. Importing this module does not import JAX."""

import contextlib
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from launcher.checkpoints.identity import files_digest, values_digest
from launcher.checkpoints.tensor import Tensor
from launcher.devices.device import Device, summarize
from launcher.errors import InputError, Option, Part, brief
from launcher.mesh.fit import fitting_plan
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.preflight.admission import on_free_devices, plan_run
from launcher.preflight.stages import Preflight
from launcher.runtime.devices import start_devices
from launcher.runtime.kernels import choose_kernels, uses_cpu_kernels
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingDefaults
from launcher.tokenizer.vocabulary import Vocabulary
from launcher.util.cache import fingerprint
from launcher.util.sizes import format_bytes

if TYPE_CHECKING:
    from launcher.engine.model import Model

log = logging.getLogger(__name__)

_OR_ALONE: tuple[Part, ...] = ("or add ", Option("processes", 1), " to run each alone.")

Progress = Callable[[str], AbstractContextManager[Callable[[float], None]]]
WeightsIdentity = Callable[[], str | None]  # `Preflight.weights_identity`


def _silently(_stage: str) -> AbstractContextManager[Callable[[float], None]]:
    return contextlib.nullcontext(lambda _: None)


def start_model(
    preflight: Preflight,
    work: Work | None = None,
    identity: object = None,
    progress: Progress = _silently,
    options: Mapping[str, Any] | None = None,
) -> "Model":
    """`identity` stands for the work itself, which the processes of one run must share.

    `options` are the user's for generating, so that the run can say which of the model's own it takes.
    """
    plan, devices, group = start_run(preflight, work, identity, options)
    vocabulary, defaults = preflight.vocabulary, preflight.sampling_defaults
    return load_model(
        plan, devices, preflight.tensors, vocabulary, defaults, group, progress, preflight.weights_identity
    )


def start_models(
    preflight: Preflight, precisions: list[str], work: Work, identity: object, progress: Progress
) -> list["Model"]:
    """The model at each precision, on one mesh. The preflight's footprint must count them all."""
    plan, devices, group = start_run(preflight, work, identity)
    vocabulary, defaults = preflight.vocabulary, preflight.sampling_defaults
    models = []
    for precision in precisions:
        footprint = plan.demand.footprint.at_precision(precision)
        own = replace(plan, demand=replace(plan.demand, footprint=footprint))
        if precision != preflight.run.precision:
            _check_numbers(own, devices, group)
        model = load_model(
            own, devices, preflight.tensors, vocabulary, defaults, group, progress, preflight.weights_identity
        )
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


def load_model(
    plan: Plan,
    devices: list[Any],
    tensors: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    defaults: SamplingDefaults,
    group: ProcessGroup,
    progress: Progress = _silently,
    weights_identity: WeightsIdentity | None = None,
) -> "Model":
    """`devices` are JAX's own objects for the plan's. Rounded weights are cached only with a `weights_identity`."""
    footprint = plan.demand.footprint
    started = time.perf_counter()
    with progress("loading") as report:
        model, bytes_by_type = build_model(
            plan, devices, tensors, vocabulary, defaults, group, report, weights_identity
        )
    stored = ", ".join(f"{format_bytes(count)} as {name}" for name, count in bytes_by_type.most_common())
    change = "unchanged" if footprint.precision == "auto" else "rounded"
    operand_type = "float32" if uses_cpu_kernels(plan.platform) else model.executor.kernels.cache_type
    arithmetic = "" if footprint.is_integer else f"; {operand_type} arithmetic"
    log.info("precision: %s (weights %s, %s%s)", footprint.precision, change, stored, arithmetic)
    log.info("loaded in %.1f s", time.perf_counter() - started)
    return model


def build_model(
    plan: Plan,
    devices: list[Any],
    tensors: Mapping[str, Tensor],
    vocabulary: Vocabulary,
    defaults: SamplingDefaults,
    group: ProcessGroup,
    report: Callable[[float], None],
    weights_identity: WeightsIdentity | None = None,
) -> tuple["Model", Counter[str]]:
    """The loaded model, and the bytes of its matrices by type. Without a `weights_identity`, it logs nothing."""
    from launcher.engine.executor import Executor
    from launcher.engine.model import Model
    from launcher.loader.placement import Placement
    from launcher.loader.rounded_cache import Loaded, RoundedCache
    from launcher.loader.weights import WeightLoader
    from launcher.model.transformer import Transformer
    from launcher.runtime.device_mesh import device_mesh

    spec = plan.demand.footprint.spec
    precision = plan.demand.footprint.precision
    mesh = device_mesh(devices, plan.mesh)
    with RUNTIME.in_use():
        kernels = choose_kernels(mesh.local_devices[0], precision)
        RUNTIME.close_before_exit()
        placement = Placement(mesh)

        def from_checkpoint() -> Loaded:
            """Reads the floats, and rounds them if the precision says so. A hit in the cache skips all of this."""
            loader = WeightLoader(spec, tensors, precision, placement, kernels, group)
            weights = loader.load(report)
            return weights, loader.bytes_by_type

        if weights_identity and plan.demand.footprint.is_integer:
            cache = RoundedCache(weights_identity(), precision, placement, kernels, group)
            weights, bytes_by_type = cache.load_or_round(from_checkpoint, report)
        else:
            weights, bytes_by_type = from_checkpoint()
        executor = Executor(Transformer(spec, kernels), weights, mesh, vocabulary.real_size)
    return Model(executor, plan, vocabulary, defaults, bytes_by_type.total(), group), bytes_by_type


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
