"""Adapters that let Stable-Baselines3 and RLlib train zoo models."""
