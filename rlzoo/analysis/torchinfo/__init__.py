"""torchinfo's table of a model, and why its totals are not ours."""
