"""A .c file that rlzoo wrote, as a Model: it is compiled and run as it is on disk."""
