"""Adapters that let Stable-Baselines3, TorchRL and RLlib train zoo models."""
