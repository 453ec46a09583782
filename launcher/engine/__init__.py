"""Scheduling, running and sampling. `Engine.step` is behind every interface."""
