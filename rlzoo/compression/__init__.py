"""Distilling a trained policy into a small one, and the search for its size."""
