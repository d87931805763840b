"""Tianshou 0.5 to 2: state dicts of policies and algorithms, and those pickled whole."""
