"""Whole networks. families.py leads from a `factory` of zoo.toml to its file."""
