"""The Actor, its back ends, and export."""
