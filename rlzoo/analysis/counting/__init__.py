"""Counting a model from one traced pass: its parameters, MACs, memory and layers."""
