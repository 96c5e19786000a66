"""Envs of every kind behind one `step`, and their spaces as a network has them."""
