"""Finds a model's files, and reads its tensors lazily under canonical names."""
