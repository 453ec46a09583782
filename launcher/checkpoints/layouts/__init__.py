"""Stored names to the canonical ones of `ModelSpec.tensors`. Each module declares a `LAYOUT`; table.py lists them."""
