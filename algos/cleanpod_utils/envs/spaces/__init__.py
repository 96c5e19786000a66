"""Converts between an env's observations and actions and a network's."""
