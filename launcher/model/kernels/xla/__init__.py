"""Plain JAX: what accelerators run, and the reference for the CPU kernels."""
