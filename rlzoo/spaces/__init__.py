"""Observation and action spaces: parsing and printing them, and their parts."""
