"""Modules of RL libraries, which are built and called as their library documents."""
