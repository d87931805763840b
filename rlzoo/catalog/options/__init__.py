"""The options of every part: their declarations, and how given values are merged and checked."""
