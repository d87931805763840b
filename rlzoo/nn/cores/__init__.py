"""Cores: the memory between an encoder and the heads."""
