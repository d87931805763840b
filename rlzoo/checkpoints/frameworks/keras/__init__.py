"""Models and weights that Keras saved."""
