"""Models of the true shapes with random weights, which need no file."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from launcher.checkpoints.tensor import Tensor, sliceable
from launcher.checkpoints.writers import mtj
from launcher.checkpoints.writers.export import Export
from launcher.checkpoints.writers.huggingface import huggingface_tensors
from launcher.config.dialects import bundled_configs, read_config
from launcher.config.huggingface import huggingface_values
from launcher.devices.device import Device
from launcher.mesh.fit import fitting_plan
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand, Plan
from launcher.mesh.shapes import Work
from launcher.runtime.devices import start_devices
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingDefaults
from launcher.spec import ModelSpec
from launcher.tokenizer.vocabulary import Vocabulary


def shape_of(name: str, *, small: bool = False) -> ModelSpec:
    spec = read_config(bundled_configs()[name]).spec
    sizes = {"layers": 2, "heads": 2, "width": 128, "mlp_width": 256, "vocab_size": 500, "context": 32}
    return replace(spec, **sizes, windows=spec.windows[:2]) if small else spec


def random_tensors(spec: ModelSpec, dtype: type) -> dict[str, Tensor]:
    """Each row is a window onto one pool of values, so any part of a tensor reads alike every time, and at once."""
    noise = np.random.default_rng(0).normal(0, 0.02, 1 << 22)
    pools = noise.astype(dtype), (1 + noise).astype(dtype)

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        pool = pools[name.endswith("norm.weight")][zlib.crc32(name.encode()) % (1 << 20) :]
        strides = (97 * pool.itemsize, pool.itemsize)[2 - len(shape) :]
        return sliceable(Path(), shape, dtype, np.ndarray(shape, dtype, pool, 0, strides).__getitem__)

    return {name: tensor(name, described.shape) for name, described in spec.tensors().items()}


def write_shards(folder: Path, spec: ModelSpec, shards: int) -> Path:
    """A GPT-J, as mesh-transformer-jax's slim checkpoint."""
    tensors = random_tensors(spec, ml_dtypes.bfloat16)
    config = read_config(bundled_configs()["gpt-j-6b"])
    mtj.write(Export(spec, tensors, config, None, (), folder.name, 383500, None, shards), folder)
    return folder


def plan_for(spec: ModelSpec, tensors: Mapping[str, Tensor], precision: str, device: Device, work: Work) -> Plan:
    footprint = Footprint(spec, {name: tensor.dtype.itemsize for name, tensor in tensors.items()}, precision)
    return fitting_plan(Demand(footprint, work, spec.context), [device]).plan


def loaded(spec: ModelSpec, tensors: Mapping[str, Tensor], precision: str, device: Device, work: Work) -> Any:
    plan = plan_for(spec, tensors, precision, device, work)
    group = ProcessGroup()
    vocabulary = Vocabulary(spec.vocab_size, spec.vocab_size, (), None)
    devices = start_devices(plan.devices, plan.largest_need(work), group)
    # These import JAX, which must wait for its settings.
    from launcher.engine.loading import ModelLoader
    from launcher.loader.placement import Placement

    loader = ModelLoader(plan, devices, tensors, vocabulary, group)
    weights, bytes_by_type = loader.plain()
    weights = as_if_calibrated(weights, Placement(loader.mesh))
    return loader.model((weights, bytes_by_type), SamplingDefaults())


def as_if_calibrated(weights: Any, placement: Any) -> Any:
    """Integer weights in the form that calibration leaves, which sets their speed. It would take minutes."""
    import jax

    from launcher.model.weights import is_linear

    def changed(part: Any) -> Any:
        if not (is_linear(part) and part.storage.group):
            return part
        neutral = np.zeros(part.inputs, np.float32), np.ones(part.inputs, np.float32), np.float32([np.inf])
        mean, scale, limit = placement.place(lambda _: neutral)
        own_scale = scale if part.input_scale is None else part.input_scale
        return replace(part, input_mean=mean, input_scale=own_scale, narrow_limit=limit)

    return jax.tree.map(changed, weights, is_leaf=is_linear)


def decode_bytes(model: Any, length: int) -> int:
    """What one token must read: the layers, the head and the cache in view, but no table that is only looked up."""
    import jax

    weights = model.executor.weights
    spec = model.executor.spec
    in_view = sum(min(length, window or length) for window in spec.windows)
    read = jax.tree.leaves([weights.layers, weights.output_head])
    item_bytes = np.dtype(model.executor.kernels.cache_type).itemsize
    return sum(array.nbytes for array in read) + 2 * item_bytes * spec.width * in_view


def transformers_model(spec: ModelSpec, dtype: str, device: str, tensors: Mapping[str, Tensor] | None = None) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(device):
        config = AutoConfig.for_model(**huggingface_values(spec, (), dtype))
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    for name, tensor in huggingface_tensors(tensors or {}, spec, flax=False).items():
        model.get_parameter(name).data.copy_(torch.from_numpy(tensor.in_rows(tensor.pieces()).copy()))
    return model
