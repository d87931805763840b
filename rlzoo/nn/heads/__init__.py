"""Heads: features to logits, a Gaussian, Q-values or a value."""
