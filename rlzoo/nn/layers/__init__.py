"""Layers that encoders, cores and heads share."""
