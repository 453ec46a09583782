"""Benchmarks for NVIDIA cards."""
