"""Plays policies: in evaluation on the host and on the device, as opponents, and for video."""
