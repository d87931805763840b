"""Dense and conv layers, and their initialisers."""
