"""Libraries that save state dicts: what their readers share, and a file for each."""
