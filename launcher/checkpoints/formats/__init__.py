"""Bytes to lazy tensors. Each format is a module that declares a `FORMAT`, and table.py lists them."""
