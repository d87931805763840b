"""The ways to run a Step: one file for each."""
