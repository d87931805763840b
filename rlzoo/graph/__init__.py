"""The graph of the torch calls in one pass: recording it, reading it, and counting its MACs."""
