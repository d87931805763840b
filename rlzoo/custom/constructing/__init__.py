"""Filling the arguments of a user's class or function from the spaces."""
