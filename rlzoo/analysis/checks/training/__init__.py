"""Checks of the methods by which a user's own code computes its loss."""
