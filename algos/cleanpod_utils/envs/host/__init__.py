"""Finds and steps the envs that run on the host: those of envpool, Gymnasium and PettingZoo."""
