"""Puts envs of every kind behind one `step`, with their spaces as a network has them."""
