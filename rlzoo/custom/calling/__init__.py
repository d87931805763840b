"""Calling a user's network in the way that was found for it, on every step."""
