"""A user's own code: importing it, constructing it and reading its results."""
