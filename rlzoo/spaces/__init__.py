"""Gymnasium spaces: reading and printing them, their leaves, image layout and environments."""
