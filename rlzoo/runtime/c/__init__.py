"""A Step as C, for `.c` files and the native back end."""
