"""Observations from any source, and running policies over them."""
