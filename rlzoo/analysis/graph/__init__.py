"""One traced pass: its calls, layers, MACs and times."""
