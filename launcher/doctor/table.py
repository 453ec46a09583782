"""The table of checks. `launch doctor` runs them all, and a run starts with those that can stop its backend."""

from launcher.devices.device import Backend
from launcher.doctor.checks import (
    amd,
    apple,
    cache,
    checkpoint,
    cluster,
    config,
    cpu,
    disk,
    environment,
    fit,
    gpu,
    gpu_libraries,
    gpu_plugin,
    gpu_users,
    jax,
    jax_platforms,
    numerics,
    tokenizer,
    tpu,
    tpu_huge_pages,
    tpu_lock,
    tpu_logs,
    tpu_runtime,
    tpu_users,
    versions,
)
from launcher.doctor.result import Check

_ACCELERATORS: tuple[Backend, ...] = ("tpu", "cuda", "rocm")

# The order puts the likeliest cause first.
CHECKS = (
    Check("versions", versions.check, stops=("cpu", *_ACCELERATORS)),
    Check("cpu", cpu.check, about="hardware"),
    Check("apple", apple.check, about="hardware"),
    Check("tpu-lock", tpu_lock.check, stops=("tpu",)),
    Check("tpu-users", tpu_users.check, stops=("tpu",)),
    Check("tpu", tpu.check, stops=("tpu",), about="hardware"),
    Check("tpu-runtime", tpu_runtime.check, stops=("tpu",)),
    Check("tpu-logs", tpu_logs.check),
    Check("tpu-huge-pages", tpu_huge_pages.check),
    Check("gpu", gpu.check, stops=("cuda",), about="hardware"),
    Check("gpu-users", gpu_users.check, stops=("cuda",), about="hardware"),
    Check("gpu-plugin", gpu_plugin.check, stops=("cuda",)),
    Check("gpu-libraries", gpu_libraries.check, stops=("cuda",)),
    Check("amd", amd.check, stops=("rocm",), about="hardware"),
    Check("jax-platforms", jax_platforms.check, stops=_ACCELERATORS),
    Check("environment", environment.check, stops=("cuda", "rocm")),
    Check("cluster", cluster.check),
    Check("cache", cache.check),
    Check("disk", disk.check),
    Check("jax", jax.check),
    Check("numerics", numerics.check, unasked_if=numerics.has_free_accelerator),
    Check("config", config.check, about="model"),
    Check("checkpoint", checkpoint.check, about="model"),
    Check("tokenizer", tokenizer.check, about="model"),
    Check("fit", fit.check, about="model"),
)
