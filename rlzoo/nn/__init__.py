"""The model contract, and the parts that models are made of."""
