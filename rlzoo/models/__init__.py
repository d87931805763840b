"""Whole networks, one file for each family."""
