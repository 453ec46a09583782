"""Lays JAX's devices out as a mesh."""

import logging
from typing import Any

import numpy as np
from jax.sharding import Mesh

from launcher.mesh.axes import DATA, MODEL, MeshShape
from launcher.runtime import jax_internals

log = logging.getLogger(__name__)


def device_mesh(devices: list[Any], shape: MeshShape) -> Mesh:
    """The mesh of a plan's devices."""
    return Mesh(device_grid(devices, shape), (DATA, MODEL))


def device_grid(devices: list[Any], shape: MeshShape) -> np.ndarray:
    """The devices as [data, model]. On a TPU the model axis follows the links; cards keep the plan's order."""
    sizes = shape.data, shape.model
    if devices[0].platform == "tpu":
        try:
            return jax_internals.along_links(sorted(devices, key=lambda device: device.id), sizes)
        except (AssertionError, NotImplementedError, ValueError) as error:
            log.warning("JAX cannot lay %s along the TPU's links, so the run may be slow or hang", shape)
            log.debug("the devices keep their order: %s", error)
    return np.array(devices).reshape(sizes)
