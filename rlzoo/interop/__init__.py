"""Checkpoints of rlzoo, Stable-Baselines3 and RLlib in; adapters for both libraries out."""
