"""What looks wrong in a network."""
