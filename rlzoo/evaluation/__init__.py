"""How well a policy plays: episodes, their statistics, perturbations, plots and video."""
