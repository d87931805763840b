"""Exported C on a Cortex-M: building it, and running it on an emulated board."""
