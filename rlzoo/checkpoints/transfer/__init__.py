"""Trained weights onto a network for other spaces."""
