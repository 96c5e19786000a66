"""Holds what several methods use and none owns: running moments, images in replay, and held noise."""
