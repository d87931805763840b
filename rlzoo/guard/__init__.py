"""Keeping a user's code from changing files while rlzoo runs it. This is no sandbox."""
