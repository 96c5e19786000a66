"""Manages a run: its launch, folder, checkpoints, logs, migrations and warm starts."""
