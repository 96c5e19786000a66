"""Deals with the process and the machine: JAX's settings, compiled calls, jobs, signals and memory."""
