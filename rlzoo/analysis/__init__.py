"""What a model costs, what looks wrong in it, and whether it keeps the contract."""
