"""The kernels that XLA compiles: what accelerators run, and the reference for the CPU kernels."""
