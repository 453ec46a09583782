"""Benchmarks of launch alone, on the CPU."""
