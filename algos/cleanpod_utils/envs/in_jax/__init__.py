"""Finds and steps the envs that are written in JAX."""
