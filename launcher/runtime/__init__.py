"""Starts JAX, keeps its compiled programs, and joins the processes of a run on several hosts."""
