"""Checkpoint folders of RLlib."""
