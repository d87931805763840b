"""The folders in which LeRobot saves ACT and Diffusion Policy."""
