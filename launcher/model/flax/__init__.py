"""The transformer as a Flax module, for users' own JAX code. Only `launcher.load_flax` imports it."""
