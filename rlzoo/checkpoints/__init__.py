"""Trained files in: one reader for each format."""
