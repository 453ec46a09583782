"""The tuned CPU path: Numba kernels that XLA calls from inside the jitted step."""
