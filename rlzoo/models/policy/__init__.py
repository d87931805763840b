"""The general policy, which most of the zoo uses. network.py has its forward pass."""
