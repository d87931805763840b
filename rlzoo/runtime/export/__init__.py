"""The formats that a policy is written in: one file for each."""
