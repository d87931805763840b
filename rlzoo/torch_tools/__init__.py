"""Tensors and modules in general. Nothing here knows of reinforcement learning."""
