"""rsl_rl 1 to 6: where each side's tensors are, its convs, and how it acts."""
