"""State dicts and whole modules of any other code, read as layers in a row."""
