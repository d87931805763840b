"""Trained weights into a network that exists: `--weights`, `transfer` and `wrap`."""
