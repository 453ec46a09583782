"""Finds every mistake that can be found without reading a weight or starting JAX."""
