"""Benchmarks beside other engines, which `benchmarks/peers/install` installs."""
