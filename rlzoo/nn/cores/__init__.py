"""Cores: the recurrent part between an encoder and the heads, which carries a hidden state."""
