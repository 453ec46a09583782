"""Meshes, memory estimates and the choice between them. Pure functions."""
