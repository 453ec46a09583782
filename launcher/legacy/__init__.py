"""All that launch does for the original tools, gpt-neo and mesh-transformer-jax."""
