"""Making and wrapping environments, and playing them."""
