"""From checked options to the Flax module and its parameters."""

import logging
from collections import deque
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from launcher.checkpoints.checksum import checks_deferred
from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.tensor import Tensor
from launcher.engine.startup import start_run
from launcher.errors import Given, InputError
from launcher.mesh.axes import MODEL
from launcher.model.flax.module import CausalLM
from launcher.model.flax.parameters import as_tree, parameter_sharding, parameter_specs
from launcher.model.kernels.xla.products import Arithmetic
from launcher.preflight.purposes import FlaxPreflight, with_head_tied
from launcher.runtime.device_mesh import device_mesh
from launcher.runtime.kernels import native_types
from launcher.runtime.lifetime import RUNTIME
from launcher.tokenizer.text_tokenizer import TextTokenizer
from launcher.util.copying import copy_values
from launcher.util.parameter_names import is_table

log = logging.getLogger(__name__)


def start_flax(preflight: FlaxPreflight) -> tuple[CausalLM, dict[str, Any]]:
    precision = preflight.run.precision
    if precision not in ("auto", "bfloat16"):  # integers have no gradient, and float16's would underflow
        raise InputError(Given("precision", precision), ", in which gradients are lost. Use auto or bfloat16.")
    plan, devices, _ = start_run(preflight)
    mesh = device_mesh(devices, plan.mesh)
    spec, tensors = with_head_tied(preflight)
    if spec.width % mesh.shape[MODEL]:
        log.warning(
            "a width of %d does not divide among %d devices, so each holds some parameters whole",
            spec.width,
            mesh.shape[MODEL],
        )
    parameters = {}
    recent: deque[object] = deque(maxlen=2)  # what was downloaded: query, key and value may be one stored matrix
    with RUNTIME.in_use(), checks_deferred():
        for name, parameter in parameter_specs(spec).items():
            tensor = tensors[name].transposed() if is_table(name) else tensors[name]
            with keeping_reads() as kept:
                parameters[name] = _on_mesh(tensor, parameter_sharding(parameter, mesh))
            recent.append(kept)
    arithmetic = Arithmetic(native_types(mesh.local_devices[0]), precision)
    module = CausalLM(spec, mesh, arithmetic, plan.demand.context, TextTokenizer(preflight.vocabulary))
    return module, {"params": as_tree(parameters)}


def _on_mesh(tensor: Tensor, sharding: NamedSharding) -> jax.Array:
    """A tensor as float32. A process reads only its own devices' shards, and each of them once."""
    stored: dict[str, np.ndarray] = {}  # kept to the end, so that a tensor that must be read whole is read once

    def shard(box: Any) -> np.ndarray:
        key = str(box)  # Python 3.11 cannot hash a slice
        if key not in stored:
            stored[key] = tensor[box].read()
        values = np.empty(stored[key].shape, np.float32)
        copy_values(stored[key].astype(np.float32, copy=False), values)
        return values

    placed: jax.Array = jax.make_array_from_callback(tensor.shape, sharding, shard).block_until_ready()
    return placed
