"""A picture of a network, from its traced graph."""
