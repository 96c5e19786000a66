"""Declares, parses and checks flags."""
