"""Networks for several agents that share their weights."""
