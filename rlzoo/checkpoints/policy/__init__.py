"""From layers in a row, as a framework lists them, to the options and weights of `policy`."""
