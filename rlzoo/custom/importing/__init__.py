"""Importing a user's script as it stands, without its training and its side effects."""
