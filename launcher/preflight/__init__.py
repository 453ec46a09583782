"""From options to a checked plan. It finds every mistake that needs neither a weight nor JAX."""
