"""The named checks of a machine and of a model."""
