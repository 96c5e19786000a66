"""The `cleanpod` command. It is installed as `cleanpod_command`, so that it starts before JAX is imported."""
