"""What must hold of a network."""
