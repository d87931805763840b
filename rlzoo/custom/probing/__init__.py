"""Finding out, from a few recorded calls, how a user's network is called and what it gives."""
