"""d3rlpy 2: its algorithms by their modules, and their encoders and scalers."""
