"""Encoders: an observation to a feature vector."""
