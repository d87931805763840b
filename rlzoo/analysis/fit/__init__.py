"""The largest version of a model within a budget."""
